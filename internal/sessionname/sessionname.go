// Package sessionname has the one rule for the name of a session, which every tool's parser applies.
package sessionname

import (
	"fmt"
	"strings"
)

const (
	letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	// maxLen is that of a file name.
	maxLen = 255
)

// Check returns an error unless name can be a link in the sessions folder, where it must not look
// like an ID.
func Check(name string) error {
	if name == "" || len(name) > maxLen || !strings.Contains(letters, name[:1]) || strings.Trim(name, letters+"0123456789._-") != "" {
		return fmt.Errorf("invalid name %q: use a letter, then up to %d letters, digits, dots, underscores and dashes", name, maxLen-1)
	}
	return nil
}
