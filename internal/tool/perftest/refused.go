package perftest

import (
	"errors"
	"strings"

	"github.com/krpingd/krpingd/internal/base/cmdline"
)

// refusedFlags are perftest's that krpingd cannot honour. A name that ends in = takes a value.
func refusedFlags() (flags []cmdline.Flag) {
	for why, names := range map[string]string{
		"krpingd has no multicast":                    "-g,--mcg -M,--MGID=",
		"krpingd tests one port at a time":            "-O,--dualport --report-per-port",
		"krpingd has no DC connections":               "--log_dci_streams= --log_active_dci_streams=",
		"krpingd has no raw Ethernet":                 "--typical_pkt_size= --flows= --flows_burst=",
		"krpingd times in microseconds":               "-C,--report-cycles",
		"--json has every counter of the port":        "-W,--report-counters=",
		"krpingd must know the peer's version":        "--dont_xchg_versions",
		"krpingd has no encryption":                   "--aes_xts --encrypt_on_tx --sig_before --aes_block_size= --data_enc_keys_number= --kek_path= --credentials_path= --data_enc_key_app_path=",
		"two krpingd ends check data with --validate": "--data_validation",
		"krpingd cannot use the memory of a GPU or another device": "--use_cuda= --use_cuda_bus_id= --use_cuda_dmabuf --cuda_mem_type= --use_rocm= --use_rocm_dmabuf " +
			"--use_neuron= --use_hl= --use_mlu= --use_opencl= --use_data_direct --mmap= --mmap-offset=",
		"krpingd does not have it": "-X,--vector= --use-srq --odp --mr_per_qp --use_hugepages --inline_recv= --recv_post_list= --dlid= --force-link= " +
			"--wait_destroy= --flow_label= --payload_file_path= --use_null_mr -L,--hop_limit= --latency_gap= --retry_count=",
	} {
		for both := range strings.FieldsSeq(names) {
			both, hasValue := strings.CutSuffix(both, "=")
			name, long, _ := strings.Cut(both, ",")
			f := cmdline.Flag{Name: name, Long: long, Set: func(string) error { return errors.New("it cannot be honoured: " + why) }}
			if hasValue {
				f.Value = "value"
			}
			flags = append(flags, f)
		}
	}
	return flags
}
