package krping

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
)

type setter = func(c *config, value string) error

func do(change func(*config)) setter {
	return func(c *config, _ string) error {
		change(c)
		return nil
	}
}

func selectKind(kind Kind) setter { return do(func(c *config) { c.kinds = append(c.kinds, kind) }) }

func setFR(c *config, value string) error {
	if value != "" {
		if _, err := number("fr", value, 1, 1, math.MaxInt32); err != nil {
			return err
		}
	}
	return selectKind(FastRegLoop)(c, "")
}

// errNotNumeric is reported together with the token, in the module's words.
var errNotNumeric = errors.New("invalid numeric value")

// number reads an integer as the module does: unsigned, in decimal, 0x hex or 0 octal, and 0 if empty.
func number(name, text string, unit, least, most int) (int, error) {
	digits, base := strings.ToLower(text), 10
	if hex, ok := strings.CutPrefix(digits, "0x"); ok {
		digits, base = hex, 16
	} else if text == "" || text[0] == '0' {
		digits, base = "0"+digits, 8
	}
	n, err := strconv.ParseUint(digits, base, 32)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return 0, errNotNumeric
	}
	n *= uint64(unit)
	if err == nil {
		text = strconv.FormatUint(n, 10)
	}
	if err != nil || n < uint64(least) || n > uint64(most) {
		return 0, fmt.Errorf("Invalid %s %s (valid range is %d to %d)", name, text, least, most) //nolint:staticcheck // the module's words
	}
	return int(n), nil
}

func integer(name string, least, most int, field func(*config) *int) setter {
	return func(c *config, value string) (err error) {
		*field(c), err = number(name, value, 1, least, most)
		return err
	}
}

func setSize(c *config, value string) (err error) {
	value, unit := cmdline.CutUnit(value)
	c.size, err = number("size", value, unit, 1, maxSize)
	c.sizeGiven = true
	return err
}

func seconds(set func(*config, time.Duration)) setter {
	return func(c *config, value string) error {
		d, err := cmdline.ParseSeconds(value)
		if err != nil {
			return fmt.Errorf("%w: %w", errNotNumeric, err)
		}
		set(c, d)
		return nil
	}
}

func setMemMode(c *config, value string) error {
	switch mode := MemMode(strings.ToLower(value)); mode {
	case FastReg, MR, Window, DMA:
		c.memMode = mode
	case "reg":
		c.memMode = FastReg
	case "window":
		c.memMode = Window
	default:
		return fmt.Errorf("unknown mem_mode %q: use fastreg, mr, mw or dma", value)
	}
	return nil
}

func address(ipv6Only bool) setter {
	return func(c *config, value string) error {
		if err := inet.CheckHost(value); err != nil {
			return err
		}
		addr, _ := inet.ParseAddr(value)
		if ipv6Only && addr.Is4() {
			return fmt.Errorf("addr6=%s is not an IPv6 address: use addr=", value)
		}
		c.addr, c.host, c.ipv6Only = addr.Unmap(), value, ipv6Only
		return nil
	}
}

func setSource(c *config, value string) error {
	addr, err := inet.ParseAddr(value)
	if err != nil {
		return fmt.Errorf("src=%s is not an IP address", value)
	}
	c.source = addr.Unmap()
	return nil
}

func setDevice(c *config, value string) error {
	c.device = value
	if value == "" {
		return errors.New("dev= needs the name of a device")
	}
	return nil
}

func setTOS(c *config, value string) error {
	tos, err := number("tos", value, 1, 0, math.MaxUint8)
	c.tos = new(uint8(tos))
	return err
}

func setMTU(c *config, value string) (err error) {
	value, unit := cmdline.CutUnit(value)
	c.mtu, err = number("mtu", value, unit, 0, math.MaxInt32)
	if err == nil && !slices.Contains([]int{256, 512, 1024, 2048, 4096}, c.mtu) {
		return fmt.Errorf("mtu=%d is no path MTU: use 256, 512, 1024 (for Ethernet's 1500), 2048 or 4096 (for 9000)", c.mtu)
	}
	return err
}

// opNames are the values of op=.
var opNames = map[verbs.Opcode]string{verbs.OpWrite: "write", verbs.OpRead: "read", verbs.OpSend: "send"}

func setOp(c *config, value string) error {
	for op, name := range opNames {
		if strings.EqualFold(value, name) {
			c.op = op
			return nil
		}
	}
	return fmt.Errorf("unknown op %q: use write, read or send", value)
}
