package attach

import (
	"context"
	"time"

	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
)

// longestPoll is how long a call waits for the output of a quiet session.
const longestPoll = time.Minute

// Run runs a command as a session of a daemon, and gives show each Output. If refresh is not 0, show is called at least
// that often. Ending ctx stops the session. The result is final, unless the command leaves the session in the background.
func Run(ctx context.Context, daemon rpc.Caller, command Command, refresh time.Duration, show func(Output)) (session.Result, error) {
	if _, err := StartSession.Call(ctx, daemon, command, answerLimit); err != nil {
		return session.Result{}, err
	}
	// A session that is stopped still has a verdict to give, so the calls below outlast ctx.
	life := context.WithoutCancel(ctx)
	defer context.AfterFunc(ctx, func() {
		_, _ = StopSession.Call(life, daemon, context.Cause(ctx).Error(), answerLimit) // The next ReadOutput fails too.
	})()
	if refresh == 0 {
		refresh = longestPoll
	}
	for {
		out, err := ReadOutput.Call(life, daemon, refresh, refresh+answerLimit)
		if err != nil {
			return session.Result{}, err
		}
		show(out)
		if out.IsOver {
			return out.Now, nil
		}
	}
}
