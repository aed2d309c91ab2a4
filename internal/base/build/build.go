// Package build says which krpingd this is.
package build

// Version is also that of the packages.
const Version = "0.2.0"
