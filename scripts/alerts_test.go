package scripts

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

// The parts of a file for promtool test rules.
type (
	ruleSeries struct {
		Series string `json:"series"`
		Values string `json:"values"`
	}
	ruleSample struct {
		Labels string `json:"labels"`
		Value  int    `json:"value"`
	}
	ruleQuery struct {
		Expr    string       `json:"expr"`
		At      string       `json:"eval_time"`
		Samples []ruleSample `json:"exp_samples"`
	}
	ruleTest struct {
		Name     string       `json:"name"`
		Interval string       `json:"interval"`
		Series   []ruleSeries `json:"input_series"`
		Queries  []ruleQuery  `json:"promql_expr_test"`
	}
)

// A fleet has nodes n1, n2 and so on. Each function names the probes, or the nodes, that have its fault from the fifth minute on.
type fleet struct {
	nodes                                    int
	fails, loses, stalls, slow, hasDeadFlows func(from, to int) bool
	// retransmits has the values of the probes that lose packets. By default they rise each minute.
	retransmits string
	// Each of these is one node, or 0.
	dead, left, portDown, portErrors, stale, noNIC, otherDevice int
	areAllDead                                                  bool
}

func (f fleet) series() (all []ruleSeries) {
	is := func(fault func(int, int) bool, from, to int) bool { return fault != nil && fault(from, to) }
	for from := 1; from <= f.nodes; from++ {
		isGone := from == f.dead || from == f.left || f.areAllDead
		add := func(name, labels, well string, isFaulty bool, faulty string) {
			if isGone && name != "up" {
				isFaulty, faulty = true, "stale"
			}
			if isFaulty { // the first five minutes of well, whose values are like 0+60x25
				well = strings.Replace(well, "x25", "x4", 1) + " " + faulty
			}
			all = append(all, ruleSeries{fmt.Sprintf(`%s{job="j",instance="i%d"%s}`, name, from, labels), well})
		}
		add("up", "", "1+0x25", isGone, "0+0x20")
		add("krpingd_build_info", "", "1+0x25", false, "")
		add("krpingd_mesh_self_info", fmt.Sprintf(`,peer="n%d"`, from), "1+0x25", false, "")
		add("krpingd_mesh_source_ok", "", "1+0x25", from == f.stale, "0+0x20")
		add("krpingd_mesh_device_ok", "", "1+0x25", from == f.noNIC, "0+0x20")
		add("krpingd_mesh_port_up", `,device="d"`, "1+0x25", from == f.portDown, "0+0x20")
		add("krpingd_mesh_port_errors_total", `,device="d",counter="symbol_error"`, "0+0x25", from == f.portErrors, "1+1x20")
		add("krpingd_mesh_port_errors_total", `,device="d",counter="local_ack_timeout_err"`, "0+9x25", false, "")
		for to := 1; to <= f.nodes; to++ {
			probe := fmt.Sprintf(`,device="d%v",peer="n%d"`, from == f.otherDevice, to)
			switch to {
			case from:
			case f.left:
				add("krpingd_mesh_up", probe, "1+0x25", true, "stale")
			default:
				add("krpingd_mesh_up", probe, "1+0x25", is(f.fails, from, to) || to == f.dead, "0+0x20")
				add("krpingd_mesh_retransmits_total", probe, "0+0x25", is(f.loses, from, to), cmp.Or(f.retransmits, "1+1x20"))
				add("krpingd_mesh_dead_flows_total", probe, "0+0x25", is(f.hasDeadFlows, from, to), "1+1x20")
				add("krpingd_mesh_latency_seconds_count", probe, "0+60x25", false, "")
				add("krpingd_mesh_latency_seconds_bucket", probe+`,le="+Inf"`, "0+60x25", false, "")
				for _, le := range []string{"0.1", "1e-05", "3e-06"} {
					faulty := "299+59x20"
					if is(f.slow, from, to) {
						faulty = "240+0x20"
					}
					add("krpingd_mesh_latency_seconds_bucket", probe+`,le="`+le+`"`, "0+60x25", is(f.stalls, from, to) || is(f.slow, from, to) && le == "3e-06", faulty)
				}
			}
		}
	}
	return all
}

func TestTheAlertsNameTheHostAtFaultAndNoOther(t *testing.T) {
	t.Parallel()
	promtool := testenv.NeedProgram(t, "promtool")
	of := func(nodes ...int) func(from, to int) bool {
		return func(from, to int) bool { return slices.Contains(nodes, from) || slices.Contains(nodes, to) }
	}
	// The first leaf has n1 to n3. The probes of n2 are left for another fault.
	areAtTwoLeaves := func(from, to int) bool { return (from-1)/3 != (to-1)/3 && from != 2 && to != 2 }
	var tests []ruleTest
	for name, c := range map[string]struct {
		fleet
		want string
	}{
		"healthy":         {fleet{nodes: 5}, ""},
		"one host":        {fleet{nodes: 5, fails: of(2)}, "HostUnreachable n2"},
		"half":            {fleet{nodes: 4, fails: of(2, 3)}, "HostUnreachable n2,HostUnreachable n3"},
		"it hears nobody": {fleet{nodes: 5, fails: func(from, _ int) bool { return from == 2 }}, "HostUnreachable n2"},
		"one link":        {fleet{nodes: 5, fails: func(from, to int) bool { return from*to == 6 }}, ""},
		"one link, from a device of another name": {fleet{nodes: 5, otherDevice: 2, fails: func(from, to int) bool { return from*to == 6 }}, ""},
		"it hears only one":                       {fleet{nodes: 6, otherDevice: 1, fails: func(from, to int) bool { return from == 1 && to != 2 }}, "HostUnreachable n1"},
		"all dead":                                {fleet{nodes: 2, areAllDead: true}, "DaemonDown n1,DaemonDown n2"},
		"a group":                                 {fleet{nodes: 5, fails: func(from, to int) bool { return (from < 3) != (to < 3) }}, "FabricFault "},
		"a lossy spine":                           {fleet{nodes: 6, loses: areAtTwoLeaves}, "FabricFault "},
		"a lossy spine and a dead host":           {fleet{nodes: 6, loses: areAtTwoLeaves, fails: of(2)}, "FabricFault ,HostUnreachable n2"},
		"dead flows":                              {fleet{nodes: 5, hasDeadFlows: func(from, to int) bool { return from <= 2 && to > 2 }}, "FabricFault "},
		"dead flows of one host":                  {fleet{nodes: 5, hasDeadFlows: of(4)}, "HostFlowsFail n4"},
		"dead flows of two hosts":                 {fleet{nodes: 4, hasDeadFlows: of(1, 4)}, "HostFlowsFail n1,HostFlowsFail n4"},
		"dead flows with some partners":           {fleet{nodes: 8, hasDeadFlows: func(from, to int) bool { return to == 8 && from < 4 }}, "HostFlowsFail n8"},
		"dead flows of one link":                  {fleet{nodes: 5, hasDeadFlows: func(from, to int) bool { return from*to == 6 }}, ""},
		"the only switch":                         {fleet{nodes: 4, fails: of(1, 2, 3, 4)}, "FabricFault "},
		"a short outage":                          {fleet{nodes: 5, loses: of(3), retransmits: "0+0x11 4+0x8"}, ""},
		"dead":                                    {fleet{nodes: 5, dead: 4}, "HostUnreachable n4,DaemonDown n4"},
		"dead, of two":                            {fleet{nodes: 2, dead: 2}, "HostUnreachable n2,DaemonDown n2"},
		"left":                                    {fleet{nodes: 5, left: 4}, ""},
		"loss":                                    {fleet{nodes: 5, loses: of(3)}, "HostLosesPackets n3"},
		"loss on a NIC":                           {fleet{nodes: 5, stalls: of(3)}, "HostLosesPackets n3"},
		"slow":                                    {fleet{nodes: 8, slow: of(3)}, "HostSlow n3"},
		"port":                                    {fleet{nodes: 5, portDown: 1, portErrors: 5}, "PortDown n1,PortErrors n5"},
		"no NIC":                                  {fleet{nodes: 5, noNIC: 3}, "MeshHasNoNIC n3"},
		"stale":                                   {fleet{nodes: 5, stale: 1}, "MeshListStale "},
	} {
		const firing = `count by (alertname, peer) (ALERTS{alertstate="firing",severity=~"critical|warning"})`
		late := ruleQuery{Expr: firing, At: "24m"}
		for alert := range strings.FieldsFuncSeq(c.want, func(r rune) bool { return r == ',' }) {
			rule, peer, _ := strings.Cut(alert, " ")
			late.Samples = append(late.Samples, ruleSample{strings.Replace(fmt.Sprintf(`{alertname="RDMA%s",peer=%q}`, rule, peer), `,peer=""`, "", 1), 1})
		}
		tests = append(tests, ruleTest{name, "1m", c.series(), []ruleQuery{{Expr: firing, At: "4m"}, late}})
	}
	runRuleTests(t, promtool, tests)
}

func runRuleTests(t *testing.T, promtool string, tests []ruleTest) {
	rules, err := filepath.Abs("examples/alerts.yml")
	testenv.Must(t, err)
	text, err := json.Marshal(struct {
		Rules []string   `json:"rule_files"`
		Tests []ruleTest `json:"tests"`
	}{[]string{rules}, tests})
	testenv.Must(t, err)
	path := filepath.Join(t.TempDir(), "tests.yml")
	testenv.Must(t, os.WriteFile(path, text, 0o600))
	if said, err := exec.CommandContext(testenv.Context(t), promtool, "test", "rules", path).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, said)
	}
}

// A railFleet has five hosts, each with the ports d0 and d1. Its faults are on d1, and last from the start.
type railFleet struct {
	fails, isSlow, hasSlowLongReads, losesClass func(from, to int) bool
	isClassOptional, hasUnusedNetwork           bool
	// Each of these is one host, or 0.
	lowRate, crcErrors, notProbed, lacksPort int
}

func (f railFleet) series() (all []ruleSeries) {
	const hosts = 5
	for from := 1; from <= hosts; from++ {
		add := func(name, labels, healthy string, isFaulty bool, faulty string) {
			if isFaulty {
				healthy = faulty
			}
			all = append(all, ruleSeries{fmt.Sprintf(`krpingd_mesh_%s{instance="i%d",%s}`, name, from, labels), healthy + "x8"})
		}
		info := func(name, labels string) { add(name, labels, "1+0", false, "") }
		info("host_info", fmt.Sprintf(`peer="m%d",host="n%[1]d"`, from))
		add("network_used", `network="10.1.0.0/16"`, "1+0", f.hasUnusedNetwork || from == f.lacksPort, "0+0")
		for rail := range 2 {
			if rail == 1 && from == f.lacksPort {
				continue
			}
			port := fmt.Sprintf(`device="d%d"`, rail)
			info("port_info", fmt.Sprintf(`%s,peer="m%d",address="10.%d.0.%[2]d"`, port, from, rail))
			add("port_probes", port, "4+0", rail == 1 && from == f.notProbed, "0+0")
			add("port_rate_bytes_per_second", port, fmt.Sprint(100*(rail+1), "+0"), rail == 1 && from == f.lowRate, "100+0")
			add("port_errors_total", port+`,counter="rx_crc_errors"`, "0+0", rail == 1 && from == f.crcErrors, "0+1")
			for to := 1; to <= hosts; to++ {
				if to == from || rail == 1 && to == f.lacksPort {
					continue
				}
				is := func(fault func(int, int) bool) bool { return rail == 1 && fault != nil && fault(from, to) }
				probe := fmt.Sprintf(`%s,peer="m%d"`, port, to)
				address := fmt.Sprintf(`,address="10.%d.0.%d"`, rail, to)
				info("probe_info", probe+address+fmt.Sprintf(`,host="n%d",peer_device="d%d",rail="r%[2]d"`, to, rail))
				add("up", probe, "1+0", is(f.fails), "0+0")
				add("median_latency_seconds", probe, fmt.Sprint(1+9*rail, "+0"), is(f.isSlow), "22+0") // One rail is ten times as slow.
				add("long_read_seconds", probe, "50+0", is(f.hasSlowLongReads), "110+0")
				info("class_info", probe+address+fmt.Sprintf(`,class="tos 106",optional="%v"`, f.isClassOptional))
				add("class_up", probe+`,class="tos 106"`, "1+0", is(f.losesClass) || is(f.fails), "0+0")
			}
		}
	}
	return all
}

func TestTheAlertsNameTheRailAtFaultAndNoOther(t *testing.T) {
	t.Parallel()
	promtool := testenv.NeedProgram(t, "promtool")
	sent, received := func(_, to int) bool { return to == 2 }, func(from, _ int) bool { return from == 2 }
	both := func(from, to int) bool { return from == 2 || to == 2 }
	var tests []ruleTest
	for name, c := range map[string]struct {
		railFleet
		alert, severity, device string
	}{
		"healthy":             {},
		"one slow pair":       {railFleet: railFleet{isSlow: func(from, to int) bool { return from*to == 6 }}},
		"dead rail":           {railFleet{fails: both}, "HostUnreachable", "critical", "d1"},
		"dead switch":         {railFleet{fails: func(int, int) bool { return true }}, "FabricFault", "critical", ""},
		"mistyped network":    {railFleet{hasUnusedNetwork: true}, "NetworkNotProbed", "warning", ""},
		"dead class":          {railFleet{losesClass: both}, "ClassUnreachable", "critical", "d1"},
		"dead optional class": {railFleet{losesClass: both, isClassOptional: true}, "ClassUnreachable", "warning", "d1"},
		"slow to send":        {railFleet{isSlow: sent}, "HostSlow", "warning", "d1"},
		"slow to receive":     {railFleet{isSlow: received}, "HostSlow", "warning", "d1"},
		"slow long Reads":     {railFleet{hasSlowLongReads: both}, "HostSlow", "warning", "d1"},
		"low rate":            {railFleet{lowRate: 2}, "PortRateLow", "warning", "d1"},
		"Ethernet errors":     {railFleet{crcErrors: 2}, "PortErrors", "warning", "d1"},
		"no probe":            {railFleet{notProbed: 2}, "PortNotProbed", "warning", "d1"},
		"no port":             {railFleet{lacksPort: 2}, "PortMissing", "warning", ""},
	} {
		query := ruleQuery{Expr: `count by (alertname, severity, host, peer, device) (ALERTS{alertstate="firing"})`, At: "7m"}
		if c.alert != "" {
			labels := fmt.Sprintf(`{alertname="RDMA%s",severity=%q,host="n2",peer="m2",device=%q}`, c.alert, c.severity, c.device)
			if c.alert == "FabricFault" || c.alert == "NetworkNotProbed" { // These alerts name no host.
				labels = strings.Replace(labels, `,host="n2",peer="m2"`, "", 1)
			}
			query.Samples = []ruleSample{{strings.Replace(labels, `,device=""`, "", 1), 1}}
		}
		tests = append(tests, ruleTest{name, "1m", c.series(), []ruleQuery{query}})
	}
	runRuleTests(t, promtool, tests)
}
