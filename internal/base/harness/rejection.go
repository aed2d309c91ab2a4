package harness

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/verbs"
)

// Magic begins the private data with which one krpingd end addresses another.
const Magic = "KRPD"

// Rejection returns the private data that tells a client why it is rejected, cut to limit bytes.
// An error about a limit names that limit last, so such an error loses its leading clauses and not its end.
func Rejection(why error, limit int) []byte {
	text, isAboutLimit := why.Error(), errors.Is(why, unix.EAGAIN) || errors.Is(why, unix.ENOMEM)
	for isAboutLimit && len(Magic)+len(text) > limit && strings.Contains(text, ": ") {
		_, text, _ = strings.Cut(text, ": ")
	}
	data := Magic + text
	return []byte(data[:min(len(data), limit)])
}

// ReasonIn returns the escaped text of a [Rejection]. For any other private data it returns "".
func ReasonIn(privateData []byte) string {
	text, isOurs := bytes.CutPrefix(privateData, []byte(Magic))
	if !isOurs {
		return ""
	}
	return escape.Peer(bytes.TrimRight(text, "\x00"))
}

// WithReason adds the server's reason to the error of a connect, if a krpingd server has rejected the connection.
func WithReason(err error) error {
	if rejection, ok := errors.AsType[*verbs.RejectError](err); ok && ReasonIn(rejection.PrivateData) != "" {
		return fmt.Errorf("%w: %s", err, ReasonIn(rejection.PrivateData))
	}
	return err
}
