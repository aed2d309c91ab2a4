package topology

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Files is what the files of --topology have said together. Its zero value is empty.
type Files struct {
	slurm      slurmTree
	infiniBand subnet
}

// maxFileSize has room for the forwarding tables of 16,384 ports in three tiers.
const maxFileSize = 4 << 30

// ReadFiles reads files in any of the four formats, and checks that they are whole and belong together.
func ReadFiles(paths []string) (f Files, _ error) {
	for _, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return f, err
		}
		err = f.read(file)
		_ = file.Close()
		if err != nil {
			return f, fmt.Errorf("%s: %w", path, err)
		}
	}
	return f, f.infiniBand.checkTables()
}

var yamlStart = regexp.MustCompile(`(?im)^[\s-]*topology\s*:`)

// read passes over the lines that it does not know, because the tools' warnings are often saved with their output.
func (f *Files) read(file io.Reader) error {
	const sniffed, longestLine = 64 << 10, 1 << 20
	limited := &io.LimitedReader{R: file, N: maxFileSize}
	text := bufio.NewReaderSize(transform.NewReader(limited, unicode.BOMOverride(transform.Nop)), sniffed)
	if start, _ := text.Peek(sniffed); yamlStart.Match(bytes.ReplaceAll(start, []byte("\r"), []byte("\n"))) { // A later read meets any error.
		return f.slurm.readYAML(text)
	}
	conf, tools := &confReader{tree: &f.slurm}, &toolReader{subnet: &f.infiniBand}
	lines := bufio.NewScanner(text)
	lines.Buffer(nil, longestLine)
	lines.Split(splitLines)
	for number := 1; lines.Scan(); number++ {
		line := strings.TrimSpace(strings.TrimPrefix(lines.Text(), "\ufeff"))
		isTaken, err := tools.take(line)
		if !isTaken {
			err = conf.take(line)
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	switch {
	case lines.Err() != nil:
		return lines.Err()
	case limited.N == 0:
		return errors.New("it is longer than 4 GiB")
	case !conf.hasRead && conf.hasBlocks:
		return errors.New("it is for Slurm's topology/block, which does not say which switch a host has. Give a file for topology/tree")
	case !conf.hasRead && !tools.hasRead:
		return errors.New("it has no switch. Give Slurm's topology.conf or topology.yaml, or the output of ibnetdiscover or dump_fts")
	}
	return errors.Join(conf.end(), tools.end())
}

// splitLines ends a line at LF, CR LF or CR.
func splitLines(data []byte, isAtEnd bool) (advance int, line []byte, _ error) {
	i := bytes.IndexAny(data, "\r\n")
	if i >= 0 && i+1 < len(data) && data[i] == '\r' && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, isAtEnd)
}
