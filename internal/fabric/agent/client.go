package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/launch"
)

// slack is how long an agent may take over a call, beyond the limits of its work. A driver can hold one up for 10 s.
const slack = 15 * time.Second

// A Client calls one agent. Its errors are those of launch.Agent.Call.
type Client struct{ Agent *launch.Agent }

func call[Answer Description | Server | Figures | turn | json.RawMessage](ctx context.Context, c Client, r request, work time.Duration) (a Answer, err error) {
	text, err := json.Marshal(r)
	if err == nil {
		text, err = c.Agent.Call(ctx, text, work+slack)
	}
	if err != nil {
		return a, err
	}
	if err := json.Unmarshal(text, &a); err != nil {
		return a, fmt.Errorf("the agent's answer cannot be read: %w", err)
	}
	return a, nil
}

// Describe comes first, and once.
func (c Client) Describe(ctx context.Context, s Selection) (Description, error) {
	return call[Description](ctx, c, request{Describe: &s}, slack)
}

// Serve starts a port's server.
func (c Client) Serve(ctx context.Context, addr netip.Addr) (Server, error) {
	return call[Server](ctx, c, request{Serve: &serving{addr}}, 0)
}

// Measure runs a test from a port that serves. A test that fails is no error.
func (c Client) Measure(ctx context.Context, t Test) (Figures, error) {
	return call[Figures](ctx, c, request{Measure: &t}, t.limit())
}

// Examine has the doctor check the link between two ports that serve, and carries its questions and their answers.
func Examine(ctx context.Context, examiner, responder Client, near, far netip.Addr) ([]doctor.Finding, error) {
	const examinationLimit = 20 * time.Second
	defer func() { _, _ = call[json.RawMessage](ctx, responder, request{Respond: &step{Own: far}}, 0) }() // the next check frees it too
	examine, respond := step{Own: near, Peer: far}, step{Own: far, Peer: near}
	for {
		t, err := call[turn](ctx, examiner, request{Examine: &examine}, examinationLimit)
		if err != nil || t.Question == nil {
			return t.Findings, err
		}
		respond.Message = t.Question
		answer, err := call[json.RawMessage](ctx, responder, request{Respond: &respond}, 0)
		if err != nil {
			return nil, err
		}
		examine, respond = step{Own: near, Message: answer}, step{Own: far}
	}
}
