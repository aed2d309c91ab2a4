package perftest

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestThePeakIsThatOfTheBestPair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var marks []loop.Mark
		var now loop.Mark
		for range rapid.IntRange(0, 40).Draw(t, "marks") {
			marks = append(marks, now)
			now.At += time.Duration(rapid.IntRange(1, 5000).Draw(t, "time"))
			now.Started += rapid.Uint64Range(0, 9).Draw(t, "posts")
			now.Completed += rapid.Uint64Range(0, now.Started-now.Completed).Draw(t, "completions")
		}
		best := 0.0
		for i, from := range marks {
			for _, to := range marks[i+1:] {
				best = max(best, (float64(to.Completed)-float64(from.Started))/(to.At-from.At).Seconds())
			}
		}
		if got := peakRate(marks); math.Abs(got-best) > best*1e-9 {
			t.Fatalf("the peak is %v, want %v", got, best)
		}
	})
}

func TestLatencyFormulas(t *testing.T) {
	var sorted []time.Duration
	for n := 1; n <= 202; n++ {
		sorted = append(sorted, time.Duration(n)*2*time.Microsecond)
	}
	testenv.Equal(t, "the figures", fmt.Sprintf("%.2f", summarize(sorted, 2)), "{1.00 202.00 100.50 100.50 57.73 199.00 201.00}")
}

func TestAReportIsShownInThisEndsUnit(t *testing.T) {
	inGigabits := wire.Report{Size: 1 << 20, Iterations: 5, Peak: 16.777216, Average: 8.388608, Mpps: 0.001}
	testenv.Equal(t, "the report", fmt.Sprintf("%.3v", new(args).reportOf(rowOf(inGigabits))), "{1048576 005 2e+03 1e+03 0.001}")
}

func TestOnlyTheTimeBetweenTheMarginsCounts(t *testing.T) {
	tally := tally{from: 10, until: 30}
	tally.begin(100)
	for now := time.Duration(103); now < 140; now += 3 {
		tally.add(now, 1, 0, nil)
	}
	testenv.Equal(t, "the span", tally.all, span{messages: 7, elapsed: 21})
}

// 64 QPs share a link that carries one message in 10 ms, so all their messages end together, every 640 ms.
func TestMessagesThatEndTogetherDoNotRaiseTheRate(t *testing.T) {
	const lanes, each = 64, 10 * time.Millisecond
	tally := tally{from: lanes*each - 2, until: 2*lanes*each - 2}
	tally.begin(0)
	for end := lanes * each; end <= 3*lanes*each; end += lanes * each {
		tally.add(end-3, 1, lanes, nil)
		tally.add(end, lanes-1, lanes, nil)
	}
	testenv.Equal(t, "the plain quotient", math.Round(float64(tally.all.messages)/tally.all.elapsed.Seconds()), 198)
	testenv.Equal(t, "the rate", math.Round(tally.rateOf(tally.all)), 100)
}

func TestEveryFlagOfPerftestIsKnown(t *testing.T) {
	const flags = `--port --ib-dev --ib-port --mtu --size --iters --tx-depth --qp-timeout --sl --gid-index --all --CPU-freq --connection --qp
		--events --vector --inline_size --outs --mcg --comm_rdma_cm --rdma_cm --tos --hop_limit --MGID --rx-depth --bidirectional --cq-mod
		--noPeak --report-cycles --report-histogrm --report-unsorted --atomic_type --dualport --post_list --duration --margin --source_mac
		--dest_mac --dest_ip --source_ip --dest_port --source_port --ethertype --limit_bw --limit_msgrate --server --client --mac_fwd
		--use_rss --report-counters --force-link --remote_mac --local_mac --remote_ip --local_ip --remote_port --local_port
		--run_infinitely --report_gbits --use-srq --no_lock --use-null-mr --report-both --reversed --pkey_index --tcp --burst_size
		--typical_pkt_size --rate_limit --rate_limit_type --rate_units --output --cpu_util --out_json --out_json_file --latency_gap
		--flow_label --retry_count --dont_xchg_versions --payload_file_path --use_cuda --use_cuda_bus_id --use_cuda_dmabuf
		--use_cuda_pcie_mapping --use_data_direct --cuda_mem_type --use_rocm --use_rocm_dmabuf --use_neuron --use_neuron_dmabuf --use_hl
		--use_mlu --use_mlu_dmabuf --use_opencl --opencl_platform_id --gpu_touch --mmap --mmap-offset --ipv6 --ipv6-addr --raw_ipv6
		--report-per-port --odp --use_hugepages --use_old_post_send --promiscuous --sniffer --raw_mcast --mr_per_qp --dlid --tclass
		--wait_destroy --flows --flows_burst --reply_every --perform_warm_up --vlan_en --vlan_pcp --recv_post_list --aes_xts
		--encrypt_on_tx --sig_before --aes_block_size --kek_path --credentials_path --data_enc_keys_number --data_enc_key_app_path
		--log_dci_streams --log_active_dci_streams --disable_pcie_relaxed --use_ooo --congest_type --bind_source_ip --write_with_imm
		--send_with_imm --no_enhanced_reorder --unsolicited_write --connectionless --cqe_poll --tph_mem --cpu_id --ph
		--disable_dynamic_polling --sig_offload --data_validation --data_validation_debug --pin_cores --numa_node --disable_numa`
	for name := range strings.FieldsSeq(flags) {
		_, err := parse([]string{"send_bw", name, "1"})
		if text := fmt.Sprint(err); strings.Contains(text, "unknown option") || strings.Contains(text, " may be ") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzArgs(f *testing.F) {
	for _, seed := range []string{"write_bw -s4K -Rab host", "send_lat --conn=UD --iters 5 -- x", "atomic_bw -D 9 -f1 -l 4 -Q2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		a, err := parse(strings.Fields(line))
		if err == nil && (a.size < 1 || a.signalEvery(a.size) > a.txDepth || (a.iterations == 0) == (a.seconds == 0)) {
			t.Fatalf("%q is %+v", line, a)
		}
	})
}

func TestWhatAPassivePeerSendsIsNoReport(t *testing.T) {
	pointer := math.Float64frombits(0x7f27aa62d9c0)
	for report, want := range map[wire.Report]bool{
		{Size: 65536, Iterations: 100, Average: 1000, Mpps: 0.016}: true,
		{}:                                 false,
		{Size: 1, Iterations: 1 << 46}:     false,
		{Size: 65536, Iterations: 1 << 46}: false,
		{Size: 65536, Iterations: 100}:     true, // from one with no clock
		{Size: 65536, Iterations: 100, Average: pointer, Mpps: pointer}: false,
	} {
		if got := rowOf(report).isMeasuredAt(65536); got != want {
			t.Errorf("%+v is taken for measured: %v", report, got)
		}
	}
}
