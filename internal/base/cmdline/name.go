package cmdline

import (
	"fmt"
	"strings"
)

const (
	letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	// maxNameLen is that of a file name.
	maxNameLen = 255
)

// CheckName returns an error unless name can be a link in the sessions folder, where it must not look
// like an ID.
func CheckName(name string) error {
	if name == "" || len(name) > maxNameLen || !strings.Contains(letters, name[:1]) || strings.Trim(name, letters+"0123456789._-") != "" {
		return fmt.Errorf("invalid name %q: use a letter, then up to %d letters, digits, dots, underscores and dashes", name, maxNameLen-1)
	}
	return nil
}
