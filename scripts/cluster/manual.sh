#!/usr/bin/env bash
# Runs the samples of the manual that need a lab, and compares their output with the manual. ONLY=REGEX picks some of the pages.
set -eu
cd "${0%/*}/../.."
go test -count 1 ./scripts -run "TestManualSamples/(${ONLY:-.})" -parallel 1 -labs
