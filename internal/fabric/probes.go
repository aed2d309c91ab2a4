package fabric

// This file says what the test of one pair sends, and what its results mean. It does no I/O.

import (
	"fmt"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
)

// An effort says how much the test of a pair sends.
type effort int

const (
	// routine is for the sweep of all pairs.
	routine effort = iota
	// patient is routine, but gives the survey the time that a slow link needs.
	patient
	// glance only shows whether the pair works at all. It measures no speed and no loss.
	glance
	// brief is routine without the count of loss. It is for a second look at a speed.
	brief
	// thorough makes the test run longer, and wait longer for an answer.
	thorough
	// deep gives the pair alone a survey as large as that of a whole endpoint. If that finds nothing, a thorough test follows.
	deep
	// deepSurvey is only that survey.
	deepSurvey
)

// A Test measures the direction from one endpoint to the server of another.
type Test struct {
	From       host.Endpoint
	To         probe.Contact
	Class      host.Class
	IsThorough bool
	// IsPingOnly leaves out the latency and the bandwidth.
	IsPingOnly bool
	// IsQuick halves the counts and the times, unless the test is thorough. Software's short stream of Writes stays as it is.
	IsQuick bool
	// SourcePort, unless 0, makes the test one stream of Writes on that flow.
	SourcePort uint16
}

// Figures are the outcome of one direction. What was not measured is 0.
type Figures struct {
	LatencyUS, Gbps float64
	// Retransmissions counts the signs that packets were lost. Some of them may belong to other traffic.
	Retransmissions uint64
	Error           string
	IsCorrupt       bool
	// IsLimit says that the Error is a host's lack of room for the test, and so tells nothing about the link.
	IsLimit bool

	survey doctor.Surveyed
	// isFlawed says that the survey has found dead flows or lost packets.
	isFlawed bool
}

// problem returns why the direction has failed or is flawed, or "".
func (f Figures) problem() string {
	if f.Error == "" && f.isFlawed {
		return "survey: " + f.flaw()
	}
	return f.Error
}

// flaw describes what the survey has found.
func (f Figures) flaw() string {
	var signs []string
	s := f.survey
	if s.DeadFlows > 0 {
		signs = append(signs, fmt.Sprintf("%d of %d flows carried no full-size packet", s.DeadFlows, s.Flows))
	}
	if s.Lost > 0 {
		signs = append(signs, fmt.Sprintf("%d of %d full-size packets were lost (%g%%)", s.Lost, s.Sent, finding.TwoDigits(100*f.lossRate())))
	}
	if s.Corrupted > 0 {
		signs = append(signs, finding.Count(int(s.Corrupted), "packet")+" arrived changed")
	}
	return strings.Join(signs, ", and ")
}

func (f Figures) lossRate() float64 { return float64(f.survey.Lost) / float64(max(f.survey.Sent, 1)) }

// The survey of an endpoint is shared among its partners. In all it has enough flows to miss one bad path in 32 less than
// once in a thousand runs, and enough packets to expect 8 losses at a rate of one in a thousand.
// A deep survey has more, because it must see two.
const (
	flowsPerEndpoint, packetsPerEndpoint = 448, 8192
	deepPackets                          = 12288
	leastFlows, mostFlows                = 16, 256
	quickFlows, quickPackets             = 16, 128
	optionalFlows                        = 4
)

// A link that is too slow for a routine survey is usually at fault anyway. If it is not, it gets a patient survey
// afterwards, which is enough for 10 Mb/s.
const routineSurveyLimit, patientSurveyLimit, deepSurveyLimit = time.Second, 12 * time.Second, 2 * time.Second

// surveyPlan returns the survey for a pair of the rail.
func (r *model) surveyPlan(rail *rail, how effort) doctor.SurveyPlan {
	plan := doctor.SurveyPlan{Class: rail.class.Class, Flows: leastFlows, Limit: routineSurveyLimit}
	if how == patient {
		plan.Limit = patientSurveyLimit
	}
	partners := max(len(rail.endpoints)-len(rail.endpoints)/len(rail.hosts), 1)
	switch {
	case how >= deep:
		plan.Flows, plan.Packets, plan.IsGentle, plan.Limit = mostFlows, deepPackets, true, deepSurveyLimit
	case how > patient:
	case rail.class.IsOptional:
		plan.Flows = optionalFlows
	case r.IsQuick:
		plan.Flows, plan.Packets = quickFlows, quickPackets
	default:
		plan.Flows = min(max((flowsPerEndpoint+partners-1)/partners, leastFlows), mostFlows)
		plan.Packets = max((packetsPerEndpoint+partners-1)/partners, plan.Flows)
	}
	return plan
}

// The stages of a Test. Each figure has a probe of its own, so that checking the data lowers neither figure.
const (
	pingStage = iota
	latencyStage
	bandwidthStage
)

// A Test takes about 0.2 seconds, so that all pairs of a thousand hosts take minutes.
const (
	// A ping is several packets on any link.
	pingSize, pingCount, pingTime = 16 << 10, 32, 50 * time.Millisecond
	readSize, readCount, readTime = 8, 200, 30 * time.Millisecond
	writeWarmup, writeTime        = 10 * time.Millisecond, 80 * time.Millisecond
	// Software is judged by a wide margin, so a shorter time is enough there.
	softwareWriteTime = 40 * time.Millisecond
	// A NIC needs a deep queue to reach its rate. A shallow one lets software measure a very slow link in time.
	nicDepth, softwareDepth = 64, 8
	answerTimeout           = time.Second
	// A NIC sends a packet again after nicAckTimeout. The kernel's own value on RoCE is longer than answerTimeout.
	nicAckTimeout = 60 * time.Millisecond
	// gbpsPerQP is what one QP of a NIC can be relied on to carry. A second QP also lets a bond or a second plane take part.
	gbpsPerQP, leastNICQPs = 100, 2
	// thoroughFactor multiplies the counts, the times and the timeout.
	thoroughFactor = 3
	// timeoutsPerTest is how many timeouts a whole Test may take.
	timeoutsPerTest = 5
)

func (t Test) series() agent.Series {
	factor := 1.0
	if t.IsThorough {
		factor = thoroughFactor
	} else if t.IsQuick {
		factor /= 2
	}
	scaled := func(d time.Duration) time.Duration { return time.Duration(factor * float64(d)) }
	timeout := max(scaled(answerTimeout), answerTimeout)
	writes := probe.Traffic{
		Kind: krping.Bandwidth, Size: agent.MaxProbeSize, Depth: softwareDepth, Warmup: writeWarmup, Duration: softwareWriteTime,
	}
	if t.From.Kind == host.NIC || t.IsThorough {
		writes.Duration = scaled(writeTime)
	}
	if t.From.Kind == host.NIC {
		writes.Depth, writes.QPs = nicDepth, min(max(int(t.From.Gbps/gbpsPerQP), leastNICQPs), agent.MaxProbeQPs)
	}
	stages := []probe.Traffic{
		pingStage:      {Kind: krping.Ping, Size: pingSize, Validate: true, Count: int(factor * pingCount), Duration: scaled(pingTime)},
		latencyStage:   {Kind: krping.ReadLatency, Size: readSize, Count: int(factor * readCount), Duration: scaled(readTime)},
		bandwidthStage: writes,
	}
	for i := range stages {
		stages[i].Timeout = timeout
		if t.From.Kind == host.NIC {
			stages[i].AckTimeout = nicAckTimeout
		}
	}
	if t.IsPingOnly {
		stages = stages[:pingStage+1]
	}
	path := probe.PathTo(t.To, t.From, t.Class)
	if t.SourcePort != 0 {
		stages, path.SourcePort = stages[bandwidthStage:], t.SourcePort
		stages[0].QPs, stages[0].Timeout = 1, answerTimeout/2
	}
	return agent.Series{
		Path: path, Port: t.From.Port, FollowsRoutes: t.From.FollowsRoutes(),
		Stages: stages, Limit: timeoutsPerTest * timeout,
	}
}

// figuresOf never takes a stage that has no result for a pass.
func figuresOf(r agent.SeriesResult, stages []probe.Traffic) Figures {
	f := Figures{Retransmissions: r.SignsOfLoss}
	for stage, traffic := range stages {
		name := map[krping.Kind]string{krping.Ping: "validated pings", krping.ReadLatency: "latency", krping.Bandwidth: "bandwidth"}[traffic.Kind]
		if stage >= len(r.Results) {
			f.Error = name + ": the agent gave no result"
			break
		}
		result := r.Results[stage]
		if !result.Passed() {
			f.Error, f.IsCorrupt, f.IsLimit = name+": "+result.Failure.Text, result.FailedWith(finding.Corruption), result.Failure.IsLimit
			break
		}
		if p := result.Packets; p != nil {
			f.Retransmissions += p.Gaps // A timeout may only be a busy peer's.
		}
		if traffic.Kind == krping.ReadLatency {
			f.LatencyUS = float64(result.Latency) / float64(time.Microsecond)
		}
		f.Gbps = result.Gbps
	}
	return f
}
