package perftest

import (
	"errors"
	"strings"

	"github.com/krpingd/krpingd/internal/base/cmdline"
)

// refusedFlags are the flags of perftest 6.29 that krpingd cannot honour.
func refusedFlags() (flags []cmdline.Flag) {
	for why, names := range map[string]string{
		"krpingd has no multicast":                                                    "-g,--mcg -M,--MGID= --connectionless",
		"krpingd tests one port at a time":                                            "-O,--dualport --report-per-port",
		"krpingd has no DC connections":                                               "--log_dci_streams= --log_active_dci_streams=",
		"krpingd has no SRD connections":                                              "--unsolicited_write",
		"krpingd has no raw Ethernet":                                                 "--typical_pkt_size= -G,--use_rss -L,--hop_limit=",
		"krpingd times in microseconds":                                               "-C,--report-cycles",
		"--json has every counter of the port":                                        "-W,--report-counters=",
		"krpingd must know the peer's version":                                        "--dont_xchg_versions",
		"two krpingd ends check data with --validate":                                 "--data_validation --data_validation_debug",
		"krpingd registers only ordinary memory":                                      "--odp --use-null-mr",
		"krpingd takes the peer's address as it comes":                                "--dlid= --flow_label=",
		"krpingd sends its own data":                                                  "--payload_file_path=",
		"krpingd takes events from completion vector 0":                               "-X,--vector=",
		"krpingd does not pause in a latency test; a krping rlat with interval= does": "--latency_gap=",
		"krpingd has no encryption or signatures": "--aes_xts --encrypt_on_tx --sig_before --sig_offload --aes_block_size= " +
			"--data_enc_keys_number= --kek_path= --credentials_path= --data_enc_key_app_path=",
		"krpingd uses no extension of one vendor's NICs":  "--congest_type= --use_ooo --inline_recv= --tph_mem= --cpu_id= --ph=",
		"krpingd has neither Data Direct nor GPU kernels": "--use_cuda_pcie_mapping --use_data_direct --gpu_touch=",
		"krpingd uses only host memory and that of NVIDIA and AMD GPUs": "--use_neuron= " +
			"--use_neuron_dmabuf --use_hl= --use_mlu= --use_mlu_dmabuf --use_musa= --use_musa_bus_id= --use_musa_dmabuf " +
			"--use_opencl= --opencl_platform_id= --use_ib_dm --use_ib_dm_dmabuf --mmap= --mmap-offset=",
	} {
		flags = append(flags, flagsNamed(names, func(string) error { return errors.New("it cannot be honoured: " + why) })...)
	}
	return flags
}

// ignoredFlags change nothing that is sent or reported.
func ignoredFlags() []cmdline.Flag {
	const (
		// These tune how perftest itself posts and polls, or turn off a feature that krpingd never turns on.
		tuning = "--cqe_poll= --disable_dynamic_polling --no_lock --recv_post_list= --no_enhanced_reorder --no_ddp"
		// perftest's RDMA tests accept the flags of its raw Ethernet tests, and ignore them.
		rawEthernet = "-B,--source_mac= -E,--dest_mac= -J,--dest_ip= -j= -K,--dest_port= -k,--source_port= -Y,--ethertype= " +
			"-Z,--server -P,--client -v,--mac_fwd --remote_mac= --local_mac= --remote_ip= --local_ip= --remote_port= --local_port= " +
			"--tcp --raw_ipv6 --raw_mcast --promiscuous --sniffer --vlan_en --vlan_pcp= --flows= --flows_burst= --reply_every="
	)
	return flagsNamed(tuning+" "+rawEthernet, func(string) error { return nil })
}

// flagsNamed reads a list such as "-g,--mcg --dlid=". A name that ends in = takes a value.
func flagsNamed(names string, set func(string) error) (flags []cmdline.Flag) {
	for both := range strings.FieldsSeq(names) {
		both, hasValue := strings.CutSuffix(both, "=")
		name, long, _ := strings.Cut(both, ",")
		f := cmdline.Flag{Name: name, Long: long, Set: set}
		if hasValue {
			f.Value = "value"
		}
		flags = append(flags, f)
	}
	return flags
}
