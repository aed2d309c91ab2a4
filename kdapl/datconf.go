package kdapl

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

const (
	maxNameLen = 255
	blanks     = " \t\r\n\u00a0"
)

// An entry is a line of dat.conf, less what only a loadable library would need.
type entry struct {
	name, origin string
	nondefault   bool
	// where is a device, an interface, an address or a host name.
	where string
	port  int
}

// The fields of a line, by the names that the DAT library's messages give them.
const (
	fieldName = iota
	fieldAPI
	fieldThreadSafety
	fieldDefault
	fieldLibrary
	fieldProviderVersion
	fieldParams
	fieldPlatform
	fieldCount
)

func fieldError(field int, format string, args ...any) error {
	names := [...]string{"ia_name", "api_ver", "thread_safety", "default", "lib_path", "provider_ver", "ia_params", "platform_params", "past the last"}
	return fmt.Errorf("field %d (%s): %w", field+1, names[min(field, fieldCount)], fmt.Errorf(format, args...))
}

// splitFields gives none for a blank line or a comment.
func splitFields(line string) (fields []string, err error) {
	for {
		line = strings.TrimLeft(line, blanks+"\ufeff")
		if line == "" || line[0] == '#' {
			return fields, nil
		}
		var field string
		if line[0] != '"' {
			end := strings.IndexAny(line+" ", blanks)
			field, line = line[:end], line[end:]
		} else if field, line, err = unquote(line[1:]); err != nil {
			return nil, fieldError(len(fields), "%w", err)
		}
		fields = append(fields, field)
	}
}

func unquote(text string) (field, rest string, err error) {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '"' {
			return plain.String(), text[i+1:], nil
		}
		if text[i] == '\\' && i+1 < len(text) {
			i++
		}
		plain.WriteByte(text[i])
	}
	return "", "", errors.New("its quote is not closed")
}

var (
	apiVersion      = regexp.MustCompile(`^[uk](1\.[12]|2\.0)$`)
	leadingNumber   = regexp.MustCompile(`^(0[xX][[:xdigit:]]+|0[0-7]*|[0-9]+)`)
	providerVersion = regexp.MustCompile(`^.+\.[0-9]+\.[0-9]+$`)
)

func parseEntry(fields []string) (e entry, err error) {
	for i, text := range fields[:min(len(fields), fieldCount)] {
		if err := e.set(i, text); err != nil {
			return e, fieldError(i, "%.80q %w", text, err)
		}
	}
	switch {
	case len(fields) < fieldCount:
		return e, fieldError(len(fields), `it is missing: a line has 8 fields, and ends like "eth0 0" ""`)
	case len(fields) > fieldCount:
		return e, fieldError(fieldCount, `%.80q is one too many: a line has 8 fields, and ends like "eth0 0" ""`, fields[fieldCount])
	}
	return e, nil
}

func (e *entry) set(field int, text string) error {
	require := func(ok bool, form string) error {
		if ok {
			return nil
		}
		return errors.New("is not " + form)
	}
	switch field {
	case fieldName:
		e.name = text
		return require(text != "" && len(text) <= maxNameLen, "a name of 1 to 255 bytes")
	case fieldAPI:
		return require(apiVersion.MatchString(text), "u or k and then 1.1, 1.2 or 2.0")
	case fieldThreadSafety:
		return require(text == "threadsafe" || text == "nonthreadsafe", "threadsafe or nonthreadsafe")
	case fieldDefault:
		e.nondefault = text == "nondefault"
		return require(e.nondefault || text == "default", "default or nondefault")
	case fieldProviderVersion:
		return require(providerVersion.MatchString(text), "a version such as dapl.2.0")
	case fieldParams:
		// As in the DAT library, the port is whatever number the second word starts with, and the rest is ignored.
		words := append(strings.Fields(text), "", "")
		port, err := strconv.ParseUint(cmp.Or(leadingNumber.FindString(words[1]), "0"), 0, 8)
		e.where, e.port = words[0], int(port)
		return require(e.where != "" && err == nil, `an interface, an address, a host name or a device, and then a port, such as "eth0 0"`)
	default:
		return nil
	}
}
