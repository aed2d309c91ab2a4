// Package cmdline has what the parsers of all tools share: getopt, numbers, seconds and session names.
package cmdline
