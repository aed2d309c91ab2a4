package report

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// WriteJSON gives each pair a line of its own, so that a million need not be in memory twice.
func (r *Report) WriteJSON(to io.Writer) error {
	head := *r
	head.Pairs = nil
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(head); err != nil {
		return err
	}
	w := bufio.NewWriter(to) // which keeps the first error
	_, _ = fmt.Fprintf(w, `%s,"pairs":[`, bytes.TrimSuffix(text.Bytes(), []byte("}\n")))
	separator := "\n"
	for i := range r.Pairs {
		text.Reset()
		if err := encoder.Encode(&r.Pairs[i]); err != nil {
			return err
		}
		_, _ = w.WriteString(separator)
		_, _ = w.Write(bytes.TrimSpace(text.Bytes()))
		separator = ",\n"
	}
	_, _ = w.WriteString("\n]}\n")
	return w.Flush()
}

// maxJSON holds the largest run.
const maxJSON = 2 << 30

// Read takes what WriteJSON has written, in this release or an earlier one.
func Read(from io.Reader) (*Report, error) {
	r := new(Report)
	err := json.NewDecoder(transform.NewReader(io.LimitReader(from, maxJSON), unicode.BOMOverride(transform.Nop))).Decode(r)
	switch {
	case r.Format > Format:
		return nil, fmt.Errorf("it has format %d, and this krpingd reads only up to %d: upgrade it", r.Format, Format)
	case errors.Is(err, io.EOF):
		return nil, errors.New("it is empty")
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errors.New("it is cut short")
	case err != nil:
		return nil, fmt.Errorf("it is not the JSON of krpingd fabric: %w", err)
	case r.Format < 1 || r.Endpoints == nil:
		return nil, errors.New("it is not the JSON of krpingd fabric: it has no format, or no endpoints")
	}
	return r, nil
}
