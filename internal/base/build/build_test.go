package build

import (
	"strings"
	"testing"
)

func TestOnlyTheSameSourceCanServe(t *testing.T) {
	for _, c := range []struct {
		own, wanted ID
		can         bool
	}{
		{"1+a", "1+a", true},
		{"1+a", "1+b", false},
		{"1+a", "1+a" + softwareOnly, true},
		{"1+a" + softwareOnly, "1+a", false},
	} {
		if c.own.CanServe(c.wanted) != c.can {
			t.Errorf("%s can serve %s: want %v", c.own, c.wanted, c.can)
		}
	}
	if own := string(Own()); !strings.HasPrefix(own, Version+"+") || strings.Contains(own, "unknown") {
		t.Errorf("this build is %s", own)
	}
}
