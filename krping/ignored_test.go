package krping

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestOptionsThatDoNothingAreNamed(t *testing.T) {
	const someServer = "server,addr=::,"
	for command, want := range map[string]string{
		someServer + "retry,interval=1":          "retry interval=",
		someServer + "persist,duplex,server_inv": "",
		someServer + "rlat,steady":               "steady",
		someClient + "persist,duplex":            "persist duplex",
		someClient + "bw,duplex,verbose":         "verbose",
		someClient + "fr,validate":               "validate",
		someClient + "retry,verbose,validate":    "",
	} {
		var named []string
		for _, line := range mustParse(t, command).warnings {
			named = append(named, strings.Fields(line)[0])
		}
		testenv.Equal(t, "the warnings of "+command, strings.Join(named, " "), want)
	}
	server, client := startPair(t, "retry", "count=1")
	bothPass(server, client)
	testenv.Contains(t, server.log(), "warning: retry does nothing here: it is for a client")
}

func TestEnvMustGiveTheDeviceThatIsNamed(t *testing.T) {
	for _, command := range []string{"server,addr=127.0.0.1", "client,addr=127.0.0.1,port=1"} {
		testenv.Fails(t, start(t, command+",dev=mlx5_0").wait(), unix.ENODEV, "dev=mlx5_0", "gave iwarp0")
	}
}
