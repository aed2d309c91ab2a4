package mesh

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/hostlist"
)

// errSettling is the usual state of a file for one look after its list has changed.
var errSettling = errors.New("has a new list, which is used once it has stayed the same for 2 seconds")

// A hostsFile is read at every look, because its size and its times do not show every change.
type hostsFile struct {
	path string
	// text is the content at the last look. Parsing it gave either hosts or parseError.
	text       []byte
	hosts      []string
	parseError error
}

// read returns the file's list, or else why the list in use must stay. Its writer may not have finished, so a list that differs from
// the one in use is taken only when two looks agree on it. The comments and the order of the hosts may differ between the looks.
func (f *hostsFile) read(inUse []string) ([]string, error) {
	earlier := f.hosts
	if err := f.look(); err != nil {
		return nil, err
	}
	if inUse == nil || haveSameHosts(f.hosts, inUse) {
		return f.hosts, nil
	}
	if name := f.cutName(inUse); name != "" {
		return nil, fmt.Errorf("%s seems half written: it ends within the name %s", f.path, name)
	}
	if !haveSameHosts(f.hosts, earlier) {
		return nil, fmt.Errorf("%s %w", f.path, errSettling)
	}
	return f.hosts, nil
}

func haveSameHosts(a, b []string) bool {
	return slices.Equal(a, b) || slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func (f *hostsFile) look() error {
	text, err := readPlainFile(f.path)
	if err != nil {
		*f = hostsFile{path: f.path}
		return err
	}
	if f.text == nil || !bytes.Equal(text, f.text) {
		f.text = text
		f.hosts, f.parseError = hostlist.Read(f.path, bytes.NewReader(text))
	}
	return f.parseError
}

// readPlainFile refuses a pipe, which could be read only once.
func readPlainFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a plain file", path)
	case isMountOfRemovedFile(path, info):
		return nil, fmt.Errorf("%s is a bind mount of a file that has since been replaced or removed: mount its folder instead", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	// Even in UTF-16, this many bytes are more than the parser takes, so it never takes a file that was cut here.
	return io.ReadAll(io.LimitReader(file, 3*osutil.MaxTextSize))
}

func isMountOfRemovedFile(path string, info os.FileInfo) bool {
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || stat.Nlink > 0 {
		return false
	}
	isMounted, _ := mountinfo.Mounted(path) // if that is unknown, the file is read as usual
	return isMounted
}

// cutName returns the host in use within whose name the file ends, if there is one.
func (f *hostsFile) cutName(inUse []string) string {
	last := f.hosts[len(f.hosts)-1]
	if bytes.HasSuffix(f.text, []byte("\n")) || slices.Contains(inUse, last) {
		return ""
	}
	listed := slices.Sorted(slices.Values(f.hosts))
	for _, name := range inUse {
		if _, isListed := slices.BinarySearch(listed, name); !isListed && strings.HasPrefix(name, last) {
			return name
		}
	}
	return ""
}
