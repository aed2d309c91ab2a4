package devices

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

const systemConf = "/etc/dat.conf"

// A Conf is a dat.conf that has been read.
type Conf struct {
	Path string
	Text []byte
	// Unreadable says why the machine's own could not be read, which is only worth a warning.
	Unreadable string
}

// ReadConf reads a dat.conf. Given no name it reads the machine's, if there is one.
func ReadConf(name string) (*Conf, error) {
	conf := &Conf{Path: cmp.Or(name, systemConf)}
	file, err := os.Open(conf.Path)
	if err == nil {
		conf.Text, err = io.ReadAll(io.LimitReader(file, osutil.MaxTextSize+1))
		_ = file.Close()
	}
	switch {
	case errors.Is(err, unix.EISDIR):
		return nil, fmt.Errorf("cannot read the dat.conf: %s is a folder", conf.Path)
	case err != nil && name != "":
		return nil, fmt.Errorf("cannot read the dat.conf: %w", err)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		conf.Unreadable = err.Error()
	}
	return conf, nil
}

// LoadConf adds the adapters of a dat.conf, and returns its bad lines.
func (a *Adapters) LoadConf(conf *Conf) (badLines []error) {
	if conf.Unreadable != "" {
		return []error{errors.New(conf.Unreadable)}
	}
	return a.Load(conf.Path, bytes.NewReader(conf.Text))
}
