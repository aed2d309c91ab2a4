package main

import "github.com/krpingd/krpingd/internal/base/build"

const version = build.Version

// describeBuild is what follows the program's name in --version.
func describeBuild() string {
	text, providers := version, "iwarp roce"
	if commit := build.Commit(); commit != "" {
		text += " (commit " + commit + ")"
	}
	if build.DrivesNICs() {
		providers += " ibverbs"
	}
	return text + "\nproviders: " + providers
}
