package main

import (
	"runtime/debug"
	"slices"
	"strings"
)

// version is also that of the packages.
const version = "0.1.0"

// describeBuild is what follows the program's name in --version.
func describeBuild() string {
	commit, providers := "", "iwarp roce"
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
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
