package cmdline

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"
)

// ParseSeconds reads a time as commands give it.
func ParseSeconds(text string) (time.Duration, error) {
	const most = 1e9
	s, err := strconv.ParseFloat(text, 64)
	if err != nil || strings.Trim(text, "0123456789.eE-") != "" || s < 0 || s > most {
		return 0, errors.New("give seconds, such as 2 or 0.5, up to 1e9")
	}
	// Rounding up keeps a tiny value from becoming 0, which means forever.
	return time.Duration(math.Ceil(s * float64(time.Second))), nil
}
