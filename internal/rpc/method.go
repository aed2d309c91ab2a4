package rpc

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A Caller carries out calls. A [Client] sends them to another process, and a [Mux] runs them in this one.
// Its method is called on many goroutines at once.
type Caller interface {
	// Call returns the answer to a request within limit. Both are JSON on one line.
	Call(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error)
}

// A Method is the name of a call, with the types of its request and its answer.
type Method[Request, Answer any] string

// None is the request or the answer of a method that has none.
type None struct{}

// Call calls the method. An error of the handler keeps its text and its errno.
func (m Method[Request, Answer]) Call(ctx context.Context, to Caller, request Request, limit time.Duration) (answer Answer, err error) {
	text, err := json.Marshal(request)
	if err == nil {
		text, err = to.Call(ctx, string(m), text, limit)
	}
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal(text, &answer); err != nil {
		return answer, errno.Errorf(unix.EPROTO, "the answer to %s cannot be read: %w", m, err)
	}
	return answer, nil
}

// Handle makes mux answer the method with handler.
func (m Method[Request, Answer]) Handle(mux Mux, handler func(context.Context, Request) (Answer, error)) {
	mux[string(m)] = func(ctx context.Context, text []byte) ([]byte, error) {
		var request Request
		if err := json.Unmarshal(text, &request); err != nil {
			return nil, errno.Errorf(unix.EPROTO, "the request for %s cannot be read: %w", m, err)
		}
		answer, err := handler(ctx, request)
		if err != nil {
			return nil, err
		}
		return json.Marshal(answer)
	}
}

// A Mux has the handler of each method. It must not be changed once it is in use.
type Mux map[string]func(ctx context.Context, request []byte) ([]byte, error)

// Call implements [Caller]. A handler's panic becomes an error.
func (mux Mux) Call(ctx context.Context, method string, request []byte, limit time.Duration) (answer []byte, err error) {
	handler := mux[method]
	if handler == nil {
		return nil, errno.Errorf(unix.EOPNOTSUPP, "the method %.40q is not served here", method)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errno.Wrap(unix.ETIMEDOUT, fmt.Errorf("%s was not over in %v", method, limit)))
	defer cancel()
	err = errno.Catch(func() (err error) {
		answer, err = handler(ctx, request)
		return err
	})
	return answer, err
}

// CallerFunc makes a [Caller] of a function.
type CallerFunc func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error)

// Call calls f.
func (f CallerFunc) Call(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
	return f(ctx, method, request, limit)
}
