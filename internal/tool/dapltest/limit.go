package dapltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

const (
	firstLimitQualifier = 0xaffab1e
	largestLMR          = 1 << 30
)

// A limit is a test that makes objects until it has enough, or the adapter has no more.
type limit struct {
	name, description string
	run               func(*limitRun) error
}

type limitRun struct {
	*job
	ctx  context.Context
	sets []*fixture
	// qualifiers counts those that have been tried.
	qualifiers kdapl.Qualifier
}

func limits() []limit {
	counted := func(name, call, result string, create func(*limitRun, *fixture) error) limit {
		return limit{name, "Count the " + strings.Fields(result)[0] + " that one program can have", func(r *limitRun) error {
			count, err := r.count(call, r.most, create)
			if err == nil {
				r.Printf("LimitTest: %s: %d", result, count)
			}
			return err
		}}
	}
	return []limit{
		counted("limit_ia", "dat_ia_open", "IAs opened", func(_ *limitRun, k *fixture) error {
			_, err := k.Open(k.scope, k.adapter)
			return err
		}),
		counted("limit_pz", "dat_pz_create", "PZs created", func(_ *limitRun, k *fixture) error { return k.keep(k.ia().CreatePZ()) }),
		counted("limit_evd", "dat_evd_kcreate", "EVDs created", func(_ *limitRun, k *fixture) error {
			return k.keep(k.ia().CreateEVD(kdapl.EVDConfig{QueueLen: 10, Flags: kdapl.EVDDTO | kdapl.EVDCR}))
		}),
		counted("limit_ep", "dat_ep_create", "EPs created", func(_ *limitRun, k *fixture) error { return k.keep(k.ia().CreateEP(k.epConfig())) }),
		counted("limit_rsp", "dat_rsp_create", "RSPs created", (*limitRun).createRSP),
		counted("limit_psp", "dat_psp_create", "PSPs created", func(r *limitRun, k *fixture) error {
			return r.atFreePort(func(q kdapl.Qualifier) error { return k.keep(k.ia().CreatePSP(q, k.requests(), kdapl.PSPConsumer)) })
		}),
		counted("limit_lmr", "dat_lmr_kcreate", "LMRs created", func(_ *limitRun, k *fixture) error {
			return k.keep(k.pz().CreateLMR(4096, kdapl.LocalRead|kdapl.LocalWrite))
		}),
		{"limit_rpost", "Count the receives that an EP holds", (*limitRun).countReceives},
		{"limit_size_lmr", "Find the largest LMR, up to 1 GiB", (*limitRun).findLargestLMR},
	}
}

func (a *args) limitFlags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "-w", Value: "COUNT", Help: "sets of the objects that a test depends on (1)", Set: cmdline.Number(&a.width, 1, 1000)},
		{Name: "-m", Value: "COUNT", Help: "the most objects to make (1000)", Set: cmdline.Number(&a.most, 1, 100_000)},
	}
}

func (a *args) readLimits(words []string) error {
	var names []string
	for _, l := range limits() {
		names = append(names, l.name)
		if len(words) == 0 || slices.Contains(words, l.name) {
			a.limits = append(a.limits, l)
		}
	}
	for _, word := range words {
		if word == "limit_cno" {
			return errors.New("limit_cno needs CNOs, which kDAPL has not")
		} else if !slices.Contains(names, word) {
			return fmt.Errorf("there is no limit test %.80s; there is %s", word, strings.Join(names, " "))
		}
	}
	return nil
}

func (j *job) runLimits(ctx context.Context) error {
	adapter, err := j.startLocal()
	defer j.Meter.StopClock()
	for _, l := range j.limits {
		if err == nil {
			err = harness.During(l.name, j.runLimit(ctx, adapter, l))
		}
	}
	return err
}

func (j *job) runLimit(ctx context.Context, adapter string, l limit) (err error) {
	stars := strings.Repeat("*", 70)
	j.Printf("%s\nLimitation Test                      %s\nDescription:  %s", stars, l.name, l.description)
	defer j.Printf("%s", stars)
	var scope dapl.Scope
	defer scope.Close(&err)
	r := &limitRun{job: j, ctx: ctx}
	for range j.width {
		r.sets = append(r.sets, &fixture{Run: &j.Run, adapter: adapter, scope: &scope})
	}
	if err = l.run(r); err == nil {
		j.Meter.Add(stats.Work{Iterations: 1})
	}
	return err
}

// count goes round the sets. Running out is the result, unless not even one object could be made.
// call is the one to name then, if any.
func (r *limitRun) count(call string, most int, create func(*limitRun, *fixture) error) (int, error) {
	for made := range most {
		k := r.sets[made%len(r.sets)]
		err := r.chargeObject(k)
		if err == nil {
			err = create(r, k)
		}
		err = cmp.Or(context.Cause(r.ctx), k.err, err)
		switch {
		case err == nil:
		case made == 0 || !errors.Is(err, kdapl.ErrInsufficientResources):
			return made, err
		default:
			if call != "" {
				major, _ := k.made.ia.Strerror(err)
				r.Printf("LimitTest: %s #%d fails: %s", call, made+1, major)
			}
			return made, nil
		}
	}
	return most, nil
}

// chargeObject counts one more object towards --max-memory. The guard counts only buffers, QPs and listeners by itself,
// and a software adapter has no limit of its own on the other objects.
func (r *limitRun) chargeObject(k *fixture) error {
	const objectCost = 8 << 10 // An EVD, which is the largest, takes about 5 KiB.
	giveBack, err := r.Guard.TakeMemory(objectCost)
	if err != nil {
		return fmt.Errorf("%w: %w", err, kdapl.ErrInsufficientResources)
	}
	k.scope.Add(func() error {
		giveBack()
		return nil
	})
	return nil
}

// atFreePort steps over the ports that others have. Qualifiers map to only so many.
func (r *limitRun) atFreePort(create func(kdapl.Qualifier) error) error {
	const ports = 32001
	for ; r.qualifiers < ports; r.qualifiers++ {
		if err := create(firstLimitQualifier + r.qualifiers); !errors.Is(err, kdapl.ErrConnQualInUse) {
			r.qualifiers++
			return err
		}
	}
	return errno.Wrap(unix.EADDRINUSE, kdapl.ErrInsufficientResources)
}

func (r *limitRun) createRSP(k *fixture) error {
	ep, err := k.ia().CreateEP(k.epConfig())
	if err := k.keep(ep, err); err != nil {
		return err
	}
	return r.atFreePort(func(q kdapl.Qualifier) error { return k.keep(k.ia().CreateRSP(q, ep, k.requests())) })
}

func (r *limitRun) countReceives() error {
	total, err := r.count("", r.most*len(r.sets), func(_ *limitRun, k *fixture) error {
		local := k.buffer().All()
		return k.link().EP.PostRecv(local, 0)
	})
	if err == nil {
		r.Printf("LimitTest: recv buffers posted per EP: %d\n                 (total posted: %d)", total/len(r.sets), total)
	}
	return err
}

func (r *limitRun) findLargestLMR() error {
	size := 0
	_, err := r.count("dat_lmr_kcreate", bits.Len(largestLMR/4096), func(*limitRun, *fixture) error {
		next := max(2*size, 4096)
		lmr, err := r.sets[0].pz().CreateLMR(next, kdapl.LocalRead|kdapl.LocalWrite)
		if err != nil {
			return cmp.Or(r.sets[0].err, err)
		}
		size = next
		return lmr.Free()
	})
	switch {
	case err != nil:
	case size == largestLMR:
		r.Printf("LimitTest: LMR of %#x bytes OK - stopping now.", size)
	default:
		r.Printf("LimitTest: Largest LMR was %#x bytes", size)
	}
	return err
}
