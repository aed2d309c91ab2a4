package attach

import (
	"bufio"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPipeDoesNotBlameTheDaemonWhenItsReaderLeaves(t *testing.T) {
	addr := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "socket")}
	listener, err := net.ListenUnix("unix", addr)
	testenv.Must(t, err)
	testenv.CloseLater(t, listener)
	command, err := net.DialUnix("unix", nil, addr)
	testenv.Must(t, err)
	daemon, err := listener.Accept()
	testenv.Must(t, err)
	testenv.CloseLater(t, daemon)
	_, err = daemon.Write([]byte("listening\n"))
	testenv.Must(t, err)

	reader, out, err := os.Pipe()
	testenv.Must(t, err)
	testenv.CloseLater(t, out)
	testenv.Must(t, reader.Close())
	testenv.Must(t, Pipe(testenv.Context(t), &Conn{command, bufio.NewReader(command)}, nil, out))
}
