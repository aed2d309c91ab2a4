// Package build says which krpingd this is.
package build

import (
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// Version is also that of the packages.
const Version = "0.2.0"

// Self is this program's file, even if that file has since been replaced or removed.
const Self = "/proc/self/exe"

func setting(key string) string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, s := range info.Settings {
			if s.Key == key {
				return s.Value
			}
		}
	}
	return ""
}

// Commit returns the start of the commit from which the program was built, or "".
func Commit() string { return fmt.Sprintf("%.12s", setting("vcs.revision")) }

// DrivesNICs reports whether the provider for kernel devices is built in.
func DrivesNICs() bool { return slices.Contains(strings.Split(setting("-tags"), ","), "ibverbs") }

// An ID names a build. Builds of one commit have the same ID on every architecture. Any other build has an ID of its own.
type ID string

const softwareOnly = "-software-only"

// Own returns the ID of this program.
var Own = sync.OnceValue(func() ID {
	source := Commit()
	if source == "" || setting("vcs.modified") != "false" {
		source = linkerID()
	}
	if !DrivesNICs() {
		source += softwareOnly
	}
	return ID(Version + "+" + source)
})

// linkerID returns a short form of the hash that Go's linker has made of the whole program.
func linkerID() string {
	file, err := elf.Open(Self)
	if err != nil {
		return "unknown"
	}
	defer func() { _ = file.Close() }()
	var note []byte
	if section := file.Section(".note.go.buildid"); section != nil {
		note, _ = section.Data() // Without the note, builds are told apart only by their versions.
	}
	return fmt.Sprintf("%.6x", sha256.Sum256(note))
}

// CanServe reports whether a program with this ID can do the work of the wanted build.
// It must have the same source, and must drive NICs if the wanted build does.
func (id ID) CanServe(wanted ID) bool { return id == wanted || id+softwareOnly == wanted }
