package dtest

import "github.com/krpingd/krpingd/internal/base/cmdline"

// Usage describes the arguments.
func Usage() string {
	return "Give both ends the same options, apart from -h:\n" + cmdline.Help(new(args).flags())
}

// UsagePage is what -U prints. dtest_suite.sh searches it to learn what it can run, so it has the words of Debian's.
const UsagePage = `
 DAPL USAGE ` + `

s: server
u: unidirectional bandwidth (default=bidirectional
w: rdma write only, streaming
W: rdma write only, ping pong
D: validate data in ping pong test
t: performance times
c: use cno
a: all data sizes with rdma write pingpong ` + `
i: increment size for all data size option
v: verbose
p: polling
d: delay before accept
b: buf length, upper bound for -W -a -i (WR_pp, all sizes, increment)
B: burst count, rdma and msgs ` + `
h: hostname/address of server, specified on client
P: provider name (default = that of the default device)
S: signal_rate (default=10, completion every 10 iterations
U: print this Usage page

--help has krpingd's own options too.
`
