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
	"github.com/krpingd/krpingd/kdapl"
)

// The machine's dat.conf is the first of these that is there. Red Hat and its kin have the second.
const systemConf, redHatConf = "/etc/dat.conf", "/etc/rdma/dat.conf"

// A Conf is a dat.conf that has been read.
type Conf struct {
	Path string
	Text []byte
	// Unreadable says why the machine's own could not be read, which is only worth a warning.
	Unreadable string
	// Missing says that the machine has none.
	Missing bool
}

// ReadConf reads a dat.conf. Given no name it reads the machine's, if there is one.
func ReadConf(name string) (*Conf, error) {
	conf := &Conf{Path: cmp.Or(name, systemConf)}
	file, err := os.Open(conf.Path)
	if name == "" && errors.Is(err, fs.ErrNotExist) {
		conf.Path = redHatConf
		file, err = os.Open(conf.Path)
		conf.Missing = errors.Is(err, fs.ErrNotExist)
	}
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
	a.conf = &Conf{Path: conf.Path, Unreadable: conf.Unreadable, Missing: conf.Missing}
	if conf.Unreadable != "" {
		return []error{errors.New(conf.Unreadable)}
	}
	return a.Load(conf.Path, bytes.NewReader(conf.Text))
}

// ExplainUnknown adds to the error for an adapter that is not there where the names have come from.
func (a *Adapters) ExplainUnknown(err error) error {
	switch {
	case a.conf == nil || !errors.Is(err, kdapl.ErrProviderNotFound):
		return err
	case a.conf.Missing:
		return fmt.Errorf("%w; no dat.conf was read, as there is neither %s nor %s", err, systemConf, redHatConf)
	case a.conf.Unreadable != "":
		return fmt.Errorf("%w; no dat.conf was read: %s", err, a.conf.Unreadable)
	}
	return fmt.Errorf("%w; the dat.conf that was read is %s", err, a.conf.Path)
}
