package krping

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// bounds are what a client's figures must be within. 0 is no bound, but for retransmits, where that is unset.
type bounds struct {
	minGbps, maxP50, maxP99 float64
	maxRetransmits          int
}

func bound(name string, field func(*config) *float64) setter {
	return func(c *config, value string) error {
		x, err := strconv.ParseFloat(value, 64)
		if err != nil || !(x > 0) || math.IsInf(x, 0) {
			return fmt.Errorf("%s=%s needs a number above 0, such as 2.5", name, value)
		}
		*field(c) = x
		return nil
	}
}

func setMaxRetransmits(c *config, value string) (err error) {
	if value == "" {
		return errors.New("max_retransmits= needs a number")
	}
	c.maxRetransmits, err = number("max_retransmits", value, 1, 0, math.MaxInt32)
	return err
}

// fit refuses a bound on what the test does not measure.
func (b bounds) fit(kind Kind) error {
	switch {
	case b.minGbps > 0 && kind == FastRegLoop:
		return errors.New("min_gbps= is for a test that moves data, and fr moves none")
	case b.maxP50+b.maxP99 > 0 && (kind == Bandwidth || kind == FastRegLoop):
		return fmt.Errorf("max_p50_us= and max_p99_us= are for the ping, rlat and wlat, since %s measures no latency", kind)
	case b.maxRetransmits != unset && kind == FastRegLoop:
		return errors.New("max_retransmits= is for a test that moves data, and fr moves none")
	}
	return nil
}

// fitDevice refuses a bound on what the device does not count.
func (b bounds) fitDevice(name string, qp verbs.QP) error {
	if _, counts := qp.Packets(); b.maxRetransmits != unset && !counts {
		return errno.Errorf(unix.EOPNOTSUPP, "max_retransmits= cannot be measured on %s, which does not count them for a connection as roce0 does", name)
	}
	return nil
}

// check names each figure that is outside its bound.
func (b bounds) check(meter *stats.Meter) error {
	var misses []string
	figures, latency := meter.Figures(), meter.Latency()
	if gbps := float64(figures.Payload) * 8 / float64(max(figures.Elapsed, 1)); gbps < b.minGbps {
		misses = append(misses, fmt.Sprintf("%.4g Gb/s is below min_gbps=%g", gbps, b.minGbps))
	}
	if p50 := stats.Microseconds(latency.P50); b.maxP50 > 0 && p50 > b.maxP50 {
		misses = append(misses, fmt.Sprintf("a p50 of %g us is above max_p50_us=%g", p50, b.maxP50))
	}
	if p99 := stats.Microseconds(latency.P99); b.maxP99 > 0 && p99 > b.maxP99 {
		misses = append(misses, fmt.Sprintf("a p99 of %g us is above max_p99_us=%g", p99, b.maxP99))
	}
	if t := figures.Transport; t != nil && b.maxRetransmits != unset && t.Retransmitted > uint64(b.maxRetransmits) {
		misses = append(misses, fmt.Sprintf("%d packets of %d were retransmitted, which is above max_retransmits=%d", t.Retransmitted, t.Sent, b.maxRetransmits))
	}
	if misses == nil {
		return nil
	}
	return errno.New(unix.ERANGE, strings.Join(misses, "; "))
}
