package host

// This file has the one rule by which the doctor, fabric and the mesh choose the traffic classes that they test.

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/verbs"
)

// A ClassKind is the field that selects a traffic class. Its words are those of the flags.
type ClassKind string

// The kinds of class. Ethernet has the type of service, and InfiniBand has the service level.
const (
	TOS ClassKind = "tos"
	SL  ClassKind = "sl"
)

// A Class is a traffic class. The zero value is the default class of a port.
type Class struct {
	Kind  ClassKind `json:",omitempty"`
	Value uint8     `json:",omitempty"`
}

// Get returns the value of the class if it is of that kind, and otherwise nil.
func (c Class) Get(kind ClassKind) *uint8 {
	if c.Kind != kind {
		return nil
	}
	return &c.Value
}

// ecnBits is how many low bits of the type of service are not part of the class.
const ecnBits = 2

func (c Class) String() string {
	switch c.Kind {
	case TOS:
		return fmt.Sprintf("ToS %d (DSCP %d)", c.Value, c.Value>>ecnBits)
	case SL:
		return fmt.Sprint("service level ", c.Value)
	}
	return "the default class"
}

// Flag returns the words that select the class on a command line, with a space in front. It is empty for the default class.
func (c Class) Flag() string {
	if c.Kind == "" {
		return ""
	}
	return fmt.Sprintf(" --%s %d", c.Kind, c.Value)
}

// takesSameQueue ignores the ECN bits, by which no switch chooses a queue.
func (c Class) takesSameQueue(other Class) bool {
	return c == other || c.Kind == TOS && other.Kind == TOS && c.Value>>ecnBits == other.Value>>ecnBits
}

// AddClasses appends each class that does not take the same queue as an earlier one.
func AddClasses(all []Class, more ...Class) []Class {
	for _, c := range more {
		if !slices.ContainsFunc(all, c.takesSameQueue) {
			all = append(all, c)
		}
	}
	return all
}

// classOfDSCP sets the ECN bits as RoCE NICs do.
func classOfDSCP(dscp uint8) Class { return Class{Kind: TOS, Value: dscp<<ecnBits | 2} }

// usualLosslessDSCP is the class that most vendors' guides give to RoCE.
const usualLosslessDSCP = 26

// KindOfClass returns the field that selects a class on a transport.
func KindOfClass(transport verbs.Transport) ClassKind {
	if transport == verbs.InfiniBand {
		return SL
	}
	return TOS
}

// A PlannedClass is a class that is to be tested. A fault in an optional class is only a warning, because nothing is set up to use it.
type PlannedClass struct {
	Class
	IsOptional bool `json:",omitempty"`
}

// MaxClasses bounds the classes of one transport. A switch has eight queues, and InfiniBand has 16 service levels.
const MaxClasses = 16

// PlanClasses returns the classes to test on a transport. named has those that the user has given, and inUse has those that
// the hosts are set up to use. The result is never empty. Its first class is the one in which speed is measured.
func PlanClasses(transport verbs.Transport, named, inUse []Class) (plan []PlannedClass) {
	ofKind := func(all []Class) []Class {
		return slices.DeleteFunc(AddClasses(nil, all...), func(c Class) bool { return c.Kind != KindOfClass(transport) })
	}
	required := ofKind(named)
	isNamed := len(required) > 0
	if !isNamed {
		required = ofKind(inUse)
		required = append(required[:min(len(required), MaxClasses-2)], Class{})
	}
	for _, c := range required {
		plan = append(plan, PlannedClass{Class: c})
	}
	usual := classOfDSCP(usualLosslessDSCP)
	if !isNamed && KindOfClass(transport) == TOS && !slices.ContainsFunc(required, usual.takesSameQueue) {
		plan = append(plan, PlannedClass{Class: usual, IsOptional: true})
	}
	return plan
}

// ClassesOfJobs returns the classes that NCCL would use if it were started as this process was.
func ClassesOfJobs() (classes []Class) {
	settings := make(map[string]string)
	userFile, isChosen := os.LookupEnv("NCCL_CONF_FILE")
	if home, err := os.UserHomeDir(); err == nil && !isChosen {
		userFile = filepath.Join(home, ".nccl.conf")
	}
	for _, path := range []string{"/etc/nccl.conf", userFile} {
		readSettings(path, settings)
	}
	for _, s := range []struct {
		name string
		kind ClassKind
		bits int
	}{{"NCCL_IB_TC", TOS, 8}, {"NCCL_IB_SL", SL, 4}} {
		text, isSet := os.LookupEnv(s.name)
		if !isSet {
			text = settings[s.name]
		}
		if value, err := strconv.ParseUint(strings.TrimSpace(text), 0, s.bits); err == nil && value != 0 {
			classes = append(classes, Class{Kind: s.kind, Value: uint8(value)})
		}
	}
	return classes
}

// readSettings adds the lines NAME=VALUE of a file. Like NCCL, it reads the number at the start of a value, and ignores the rest.
func readSettings(path string, settings map[string]string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	lines, _ := osutil.ReadLines(file) // NCCL could not use such a file either.
	for _, line := range lines {
		name, value, _ := strings.Cut(line, "=")
		if words := strings.FieldsFunc(value, func(r rune) bool { return r <= ' ' || r == '#' }); len(words) > 0 {
			settings[strings.TrimSpace(name)] = words[0]
		}
	}
}
