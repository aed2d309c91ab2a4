package perftest

// The lines are those of perftest 6.06, to the blank, since scripts count on their order and their columns.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
)

const rule = "---------------------------------------------------------------------------------------"

// printf prints nothing under --output.
func (j *job) printf(format string, values ...any) {
	if j.args.onlyFigure != "" {
		return
	}
	for line := range strings.SplitSeq(fmt.Sprintf(format, values...), "\n") {
		j.session.LogColumns(line)
	}
}

func (j *job) printBanner() {
	if a := &j.args; a.postList > 1 && a.cqMod == 0 {
		j.printf(rule + "\nPost List requested - CQ moderation will be the size of the post list")
	}
	if stars := strings.Repeat("*", 36); !j.args.isClient() {
		j.printf("\n%s\n* Waiting for client to connect... *\n%[1]s", stars)
	}
}

func (a *args) title() string {
	words := []string{map[verb]string{writeVerb: "RDMA_Write", readVerb: "RDMA_Read", sendVerb: "Send", atomicVerb: "Atomic " + a.atomicType}[a.verb]}
	if a.immediate {
		words[0] += "_imm"
	}
	if a.duplex {
		words = append(words, "Bidirectional")
	}
	if a.postList > 1 {
		words = append(words, "Post List")
	}
	return strings.Join(words, " ") + either(a.isLatency, " Latency Test", " BW Test")
}

func either(is bool, yes, no string) string {
	if is {
		return yes
	}
	return no
}

func onOff(is bool) string { return either(is, "ON", "OFF") }

// A setting is a line of the report's head, or half of one, and a key of its JSON.
type setting struct {
	label, key, value, suffix string
	isNumber, isShown         bool
}

func (t *test) settings() []setting {
	text := func(label, key, value string) setting {
		return setting{label: label, key: key, value: value, isShown: true}
	}
	number := func(label, key string, value int, suffix string, isShown bool) setting {
		return setting{label: label, key: key, value: fmt.Sprint(value), suffix: suffix, isNumber: true, isShown: isShown}
	}
	first, transport := t.lanes[0], t.info.Transport
	return slices.DeleteFunc([]setting{
		text(" Dual-port       : ", "Dual_port", "OFF"),
		text("\t\tDevice         : ", "Device", t.info.Name),
		number(" Number of qps   : ", "Number_of_qps", t.qps, "", true),
		text("\t\tTransport type : ", "Transport_type", either(transport == verbs.IWARP, "IW", "IB")),
		text(" Connection type : ", "Connection_type", either(t.datagrams, "UD", "RC")),
		text("\t\tUsing SRQ      : ", "Using_SRQ", onOff(t.sharesReceives)),
		text(" PCIe relax order: ", "PCIe_relax_order", onOff(t.isRelaxed())),
		text(" ibv_wr* API     : ", "ibv_wr_API", "OFF"),
		number(" TX depth        : ", "TX_depth", t.txDepth, "", t.isClient() || t.duplex),
		number(" Post List       : ", "Post_List", t.postList, "", t.postList > 1),
		number(" RX depth        : ", "RX_depth", t.rxDepth, "", t.usesReceives() && (!t.isClient() || t.duplex)),
		number(" CQ Moderation   : ", "CQ_Moderation", t.signalEvery(t.sizes()[0]), "", !t.isLatency),
		number(" Mtu             : ", "Mtu", t.pathMTU, "[B]", true),
		text(" Link type       : ", "Link_type", linkTypeOf(t.info)),
		number(" GID index       : ", "GID_index", int(first.own.GIDIndex), "", first.own.GID.IsValid()),
		number(" Max inline data : ", "Max_inline_data", first.qp.MaxInline(), "[B]", !t.hasResponses()),
		number(" Outstand reads  : ", "Outstand_reads", t.reads, "", t.hasResponses()),
		text(" rdma_cm QPs\t : ", "rdma_cm_QPs", onOff(t.byCM)),
		{label: " Use ROCm memory : ", key: "Use_ROCm_memory", value: "ON", isShown: t.library == gpu.ROCm},
		text(" Data ex. method : ", "Data_ex_method", either(t.sideByCM, "rdma_cm", "Ethernet")),
		number(" \tTOS    : ", "TOS", t.tos, "", t.tos != unset && t.byCM),
	}, func(s setting) bool { return !s.isShown })
}

func (t *test) printSettings() error {
	var head strings.Builder
	head.WriteString(rule + "\n" + strings.Repeat(" ", 20) + t.title())
	if t.events {
		head.WriteString("\n Test with events. Using " + t.info.Name + "_comp0")
	}
	for _, s := range t.settings() {
		head.WriteString(either(strings.Contains(s.label[:2], "\t"), "", "\n") + s.label + s.value + s.suffix)
	}
	t.printf("%s\n%s", &head, rule)
	if t.byCM && !t.isClient() {
		t.printf(" Waiting for client rdma_cm QP to connect\n Please run the same command with the IB/RoCE interface IP\n" + rule)
	}
	for _, l := range t.lanes {
		t.printKeys("local", l.own)
	}
	for _, l := range t.lanes {
		t.printKeys("remote", l.theirs)
	}
	t.printf(rule)
	return nil
}

// hex is C's %#0Nx, whose width counts the 0x, which a 0 does not get.
func hex(value uint64, width int) string {
	if value == 0 {
		return strings.Repeat("0", width)
	}
	return fmt.Sprintf("0x%0*x", width-2, value)
}

func (t *test) printKeys(whose string, k wire.Keys) {
	line := fmt.Sprintf(" %s address: LID %s QPN %s PSN %s", whose, hex(uint64(k.LID), 4), hex(uint64(k.QPN), 6), hex(uint64(k.PSN), 6))
	if t.verb == readVerb && !t.sideByCM {
		line += " OUT " + hex(uint64(k.Reads), 4)
	}
	if (t.verb == readVerb || t.verb == writeVerb) && !t.sideByCM {
		line += fmt.Sprintf(" RKey %s VAddr %s", hex(uint64(k.RKey), 8), hex(k.Addr, 16))
	}
	if t.lanes[0].own.GID.IsValid() {
		var octets [16]string
		for i, b := range k.GID.As16() {
			octets[i] = fmt.Sprintf("%02d", b)
		}
		line += "\n GID: " + strings.Join(octets[:], ":")
	}
	t.printf("%s", line)
}

func (a *args) unitName() string { return either(a.gigabits, "Gb", "MB") }

func (t *test) printHeading() {
	heading := fmt.Sprintf(" #bytes     #iterations    BW peak[%s/sec]    BW average[%[1]s/sec]   MsgRate[Mpps]", t.unitName())
	if t.isLatency && t.iterations == 0 {
		heading = " #bytes        #iterations       t_avg[usec]    tps average"
	} else if t.isLatency {
		heading = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] "
	}
	t.printf("%s%s", heading, either(t.showsCPU, "    CPU_Util[%]", ""))
}

func (t *test) printLastRule(err error) {
	if err == nil && !t.showsBoth {
		t.printf(rule)
	}
}

// A column is a figure of a row, and a key of its JSON.
type column struct {
	key, format string
	value       float64
}

func (t *test) printRow(r row) {
	line, columns := t.bandwidthLine(r)
	if t.isLatency {
		line, columns = t.latencyLine(r)
	}
	if t.showsCPU {
		line, columns = line+fmt.Sprintf("\t    %-3.2f", r.cpu), append(columns, column{"CPU_util", "%.2f", r.cpu})
	}
	t.printf("%s", line)
	for _, c := range columns {
		if c.key == map[string]string{"bandwidth": "BW_average", "message_rate": "MsgRate", "latency": "t_avg"}[t.onlyFigure] {
			t.session.Log(fmt.Sprintf("%f", c.value))
		}
	}
	t.saveJSON(r, columns)
}

func (t *test) bandwidthLine(r row) (string, []column) {
	report, format, figure := t.reportOf(r), " %-7d    %-10d       %-7.2f            %-7.2f\t\t   %-7.6f", "%.2f"
	if t.gigabits && report.Average < 0.1 {
		format, figure = " %-7d    %d           %-7.6f            %-7.6f            %-7.6f", "%.6f"
	}
	return fmt.Sprintf(format, r.size, r.iterations, report.Peak, report.Average, report.Mpps),
		[]column{{"BW_peak", figure, report.Peak}, {"BW_average", figure, report.Average}, {"MsgRate", "%.6f", report.Mpps}}
}

func (t *test) latencyLine(r row) (string, []column) {
	if t.iterations == 0 {
		mean := 1e6 / r.rate / t.tripParts()
		return fmt.Sprintf(" %-7d       %d            %-7.2f        %-7.2f", r.size, r.iterations, mean, r.rate),
			[]column{{"t_avg", "%.2f", mean}, {"tps_average", "%.2f", r.rate}}
	}
	if t.listsUnsorted {
		t.printSamples(r.samples)
	}
	slices.Sort(r.samples)
	if t.listsSorted {
		t.printSamples(r.samples[:len(r.samples)-outliers])
	}
	if t.listsSorted || t.listsUnsorted {
		t.printf(rule)
		t.printHeading()
	}
	l := summarize(r.samples, t.tripParts())
	return fmt.Sprintf(" %-7d %d          %-7.2f        %-7.2f      %-7.2f  \t       %-7.2f     \t%-7.2f\t\t%-7.2f \t\t%-7.2f",
			r.size, r.iterations, l.least, l.most, l.typical, l.mean, l.deviation, l.p99, l.p999),
		[]column{
			{"t_min", "%.2f", l.least}, {"t_max", "%.2f", l.most}, {"t_typical", "%.2f", l.typical}, {"t_avg", "%.2f", l.mean},
			{"t_stdev", "%.2f", l.deviation}, {"percentile_99", "%.2f", l.p99}, {"percentile_99.9", "%.2f", l.p999},
		}
}

func (t *test) printSamples(samples []time.Duration) {
	t.printf("#, usec")
	for i := 0; i < len(samples) && t.stop.Err() == nil; i++ {
		t.printf("%d, %.6g", i+1, stats.Microseconds(samples[i])/t.tripParts())
	}
}

func (t *test) printDirections(own, theirs row) {
	t.printf(rule)
	for i, r := range []row{own, theirs} {
		line, _ := t.bandwidthLine(r)
		t.printf("\n %s results: \n%s", either(i == 0, "Local", "Remote"), rule)
		t.printHeading()
		t.printf("%s\n%s", line, rule)
	}
}
