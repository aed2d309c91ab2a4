#!/usr/bin/env bash
# The handshakes that no option asks for are tested from Go.
exec krping.test -test.run 'TestLab' -test.v
