package hostlist

import (
	"fmt"
	"strconv"
	"strings"
)

// Compress writes hosts as a list that Parse reads back, in the same order.
func Compress(hosts []string) string {
	var words []string
	for len(hosts) > 0 {
		stem, _, _ := splitNumber(hosts[0])
		var spans []string
		taken := 0
		for taken < len(hosts) {
			span, length := spanAt(hosts[taken:], stem)
			if length == 0 {
				break
			}
			spans, taken = append(spans, span), taken+length
		}
		if taken < 2 {
			words, hosts = append(words, hosts[0]), hosts[1:]
		} else {
			words, hosts = append(words, stem+"["+strings.Join(spans, ",")+"]"), hosts[taken:]
		}
	}
	return strings.Join(words, ",")
}

// splitNumber returns no digits for a name that does not end in a number.
func splitNumber(name string) (stem, digits string, number uint64) {
	stem = strings.TrimRight(name, "0123456789")
	number, err := strconv.ParseUint(name[len(stem):], 10, 32)
	if err != nil || len(name)-len(stem) > 18 || strings.Contains(name, ":") {
		return name, "", 0
	}
	return stem, name[len(stem):], number
}

// spanAt covers the hosts at the start that have the stem and count up by one.
func spanAt(hosts []string, stem string) (span string, length int) {
	own, first, number := splitNumber(hosts[0])
	if own != stem || first == "" {
		return "", 0
	}
	for length < len(hosts) && hosts[length] == fmt.Sprintf("%s%0*d", stem, len(first), number+uint64(length)) {
		length++
	}
	if length == 1 {
		return first, 1
	}
	return first + "-" + hosts[length-1][len(stem):], length
}
