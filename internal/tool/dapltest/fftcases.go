package dapltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/krpingd/krpingd/kdapl"
)

// features has the cases under the numbers of Debian's dapltest.
func features() []feature {
	return []feature{
		{"hwconn", "Hardware connection", []fftCase{
			{"Open and close the adapter.", func(c caseRun) error { return errorOf(c.ia().Query()) }},
			{"Open adapters that do not exist.", caseRun.openUnknown},
			{"Close a nil IA.", func(caseRun) error { return gives(kdapl.ErrInvalidHandle, (*kdapl.IA)(nil).Close(kdapl.Abrupt)) }},
			{"Close an IA abruptly while it has an EP.", caseRun.closeWithEP},
		}},
		{"endpoint", "EndPoint management", []fftCase{
			{"Create and free an EP.", func(c caseRun) error { return errorOf(c.link().EP.Query()) }},
			{"Create an EP in a freed PZ.", func(c caseRun) error {
				pz, err := c.ia().CreatePZ()
				return cmp.Or(err, pz.Free(), gives(kdapl.ErrInvalidHandle, c.keep(c.ia().CreateEP(kdapl.EPConfig{PZ: pz}))))
			}},
			{"Free an EP that has a receive posted.", func(c caseRun) error {
				local := c.buffer().All()
				return c.link().EP.PostRecv(local, 0)
			}},
		}},
		{"pz", "Protection Zone management", []fftCase{
			{"Create and free a PZ.", func(c caseRun) error { return errorOf(c.pz().Query()) }},
			{"Free a PZ that has an EP.", func(c caseRun) error { return gives(kdapl.ErrInvalidState, c.epConfig().PZ.Free()) }},
			{"Free a PZ that has an LMR.", func(c caseRun) error { return cmp.Or(c.register(1024), gives(kdapl.ErrInvalidState, c.pz().Free())) }},
		}},
		{"mem", "Memory register/deregister", []fftCase{
			{"Register 1024 bytes.", func(c caseRun) error { return c.register(1024) }},
			{"Register memory, free that LMR, and register it again.", caseRun.registerAgain},
			{"Register 0 bytes.", func(c caseRun) error { return gives(kdapl.ErrLength, c.register(0)) }},
			{"Register in a nil PZ.", func(c caseRun) error {
				return gives(kdapl.ErrInvalidHandle, c.keep((*kdapl.PZ)(nil).CreateLMR(1024, kdapl.LocalRead)))
			}},
			{"Free a nil LMR.", func(caseRun) error { return gives(kdapl.ErrInvalidHandle, (*kdapl.LMR)(nil).Free()) }},
		}},
		{"connmgt", "Connect Management (Server side)", []fftCase{
			{"Wait 10 ms at an idle service point.", func(c caseRun) error { return c.waitIdly(10 * time.Millisecond) }},
			{"Wait no time at an idle service point.", func(c caseRun) error { return c.waitIdly(0) }},
		}},
		{"queryinfo", "Queryinfo", queryCases()},
	}
}

func (c caseRun) openUnknown() (err error) {
	for _, name := range []string{"", " ", c.adapter + "?", "?" + c.adapter, strings.Repeat("?", 1000)} {
		err = cmp.Or(err, gives(kdapl.ErrProviderNotFound, errorOf(c.Open(c.scope, name))))
	}
	return err
}

func (c caseRun) closeWithEP() error {
	ia, err := c.Registry.Open(c.adapter, kdapl.IAConfig{})
	if err != nil {
		return err
	}
	pz, pzErr := ia.CreatePZ()
	ep, epErr := ia.CreateEP(kdapl.EPConfig{PZ: pz})
	return cmp.Or(pzErr, epErr, ia.Close(kdapl.Abrupt), gives(kdapl.ErrInvalidHandle, ep.Free()))
}

func (c caseRun) register(size int) error {
	return c.keep(c.pz().CreateLMR(size, kdapl.LocalRead|kdapl.LocalWrite))
}

func (c caseRun) registerAgain() error {
	memory := c.buffer().LMR
	lmr, err := c.pz().ShareLMR(memory, kdapl.LocalRead)
	return cmp.Or(err, lmr.Free(), c.keep(c.pz().ShareLMR(memory, kdapl.LocalRead)))
}

func (c caseRun) listen() (*kdapl.PSP, error) {
	psp, err := c.ia().CreatePSP(0, c.requests(), kdapl.PSPConsumer)
	return psp, c.keep(psp, err)
}

func (c caseRun) waitIdly(timeout time.Duration) error {
	_, err := c.listen()
	ctx, cancel := context.WithTimeout(c.ctx, timeout)
	defer cancel()
	return cmp.Or(err, gives(kdapl.ErrTimeoutExpired, errorOf(c.requests().Wait(ctx))))
}

func queryCases() []fftCase {
	noCNOs, noResults := unsupported("kDAPL has no CNOs"), unsupported("in Go a query returns its result")
	return []fftCase{
		{"Query an IA.", func(c caseRun) error {
			info, err := c.ia().Query()
			return holds(err, info.Name == c.adapter && info.AsyncEVD != nil && info.MaxDTOs > 0, "the IA must have its name, async EVD and limits")
		}},
		{"Query a CNO.", noCNOs},
		{"Query an EVD.", func(c caseRun) error {
			info, err := c.requests().Query()
			return holds(err, info.IA == c.ia() && info.Flags == kdapl.EVDCR && info.QueueLen >= 8, "the EVD must have its IA, flags and length")
		}},
		{"Query a PSP.", func(c caseRun) error {
			psp, err := c.listen()
			info, queryErr := psp.Query()
			return holds(cmp.Or(err, queryErr), info.EVD == c.requests() && info.Qualifier != 0, "the PSP must have its EVD and qualifier")
		}},
		{"Query an RSP.", func(c caseRun) error {
			rsp, err := c.ia().CreateRSP(0, c.link().EP, c.requests())
			info, queryErr := rsp.Query()
			return holds(cmp.Or(c.keep(rsp, err), queryErr), info.EVD == c.requests() && info.EP == c.link().EP, "the RSP must have its EVD and EP")
		}},
		{"Query a CR, from this IA to itself.", caseRun.queryCR},
		{"Query an EP.", func(c caseRun) error {
			info, err := c.link().EP.Query()
			return holds(err, info.State == kdapl.Unconnected && info.PZ == c.pz(), "the EP must be unconnected, and in its PZ")
		}},
		{"Query a PZ.", func(c caseRun) error {
			info, err := c.pz().Query()
			return holds(err, info.IA == c.ia(), "the PZ must have its IA")
		}},
		{"Query an LMR.", func(c caseRun) error {
			info, err := c.buffer().LMR.Query()
			return holds(err, info.PZ == c.pz() && info.Remote.Length == len(c.buffer().Bytes), "the LMR must have its PZ and length")
		}},
		{"Query an RMR.", caseRun.queryRMR},
		{"Query an IA into a nil result.", noResults},
		{"Query a nil IA.", func(caseRun) error { return gives(kdapl.ErrInvalidHandle, errorOf((*kdapl.IA)(nil).Query())) }},
		{"Query a CNO into a nil result.", noCNOs},
		{"Query a freed CNO.", noCNOs},
		{"Query an EVD into a nil result.", noResults},
		{"Query a freed EVD.", func(c caseRun) error {
			evd, err := c.ia().CreateEVD(kdapl.EVDConfig{QueueLen: 8, Flags: kdapl.EVDSoftware})
			return cmp.Or(err, evd.Free(), gives(kdapl.ErrInvalidHandle, errorOf(evd.Query())))
		}},
		{"Query a PSP into a nil result.", noResults},
		{"Query a freed PSP.", func(c caseRun) error {
			psp, err := c.ia().CreatePSP(0, c.requests(), kdapl.PSPConsumer)
			return cmp.Or(err, psp.Free(), gives(kdapl.ErrInvalidHandle, errorOf(psp.Query())))
		}},
	}
}

func (c caseRun) queryCR() error {
	const greeting = "queryinfo"
	psp, err := c.listen()
	sp, spErr := psp.Query()
	ia, iaErr := c.ia().Query()
	if err := cmp.Or(err, spErr, iaErr); err != nil {
		return err
	}
	own := ia.Addrs[0]
	if own.IsUnspecified() {
		own = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if err := c.link().EP.Connect(kdapl.ConnectParams{Addr: own, Qualifier: sp.Qualifier, Timeout: kdapl.Forever, PrivateData: []byte(greeting)}); err != nil {
		return err
	}
	event, err := c.Watch(c.ctx, c.scope).Next(c.made.requests)
	info, queryErr := event.CR.Query()
	return holds(cmp.Or(err, queryErr, event.CR.Reject(nil)),
		info.Qualifier == sp.Qualifier && strings.HasPrefix(string(info.PrivateData), greeting), "the CR must have its qualifier and private data")
}

func (c caseRun) queryRMR() error {
	rmr, err := c.pz().CreateRMR()
	if errors.Is(err, kdapl.ErrNotImplemented) {
		return fmt.Errorf("%w: %w", errUnsupported, err)
	}
	info, queryErr := rmr.Query()
	return holds(cmp.Or(c.keep(rmr, err), queryErr), info.PZ == c.pz(), "the RMR must have its PZ")
}
