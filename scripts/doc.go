// Package scripts holds no code. Its tests run the shell scripts of this folder.
package scripts
