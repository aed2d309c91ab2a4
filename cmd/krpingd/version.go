package main

import (
	"runtime/debug"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/build"
)

const version = build.Version

// describeBuild is what follows the program's name in --version.
func describeBuild() string {
	commit, providers := "", "iwarp roce"
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			switch {
			case setting.Key == "vcs.revision":
				commit = " (commit " + setting.Value[:min(len(setting.Value), 12)] + ")"
			case setting.Key == "-tags" && slices.Contains(strings.Split(setting.Value, ","), "ibverbs"):
				providers += " ibverbs"
			}
		}
	}
	return version + commit + "\nproviders: " + providers
}
