package verbs_test

import (
	"context"
	"go/ast"
	"go/parser"
	"go/token"
	"math"
	"net/netip"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
	"github.com/krpingd/krpingd/verbs/iwarp"
	"github.com/krpingd/krpingd/verbs/roce"
	"github.com/krpingd/krpingd/verbs/verbstest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

type treatment string

const (
	wrapped treatment = "wrapped"
	passes  treatment = "passes through"
)

// methods says what guard, fault and harness.OnNewQP, in that order, do with each method. They embed
// the interfaces, so a new method compiles and skips the limits, the faults and the counters. List
// it here once that is known to be right, or has been mended.
var methods = map[string][len(wrappers)]treatment{
	"Device.Info":     {passes, passes, passes},
	"Device.Ports":    {passes, passes, passes},
	"Device.Alloc":    {wrapped, passes, passes},
	"Device.CreatePD": {passes, wrapped, passes},
	"Device.CreateCQ": {passes, wrapped, passes},
	"Device.CreateQP": {wrapped, wrapped, wrapped},
	"Device.Resolve":  {wrapped, passes, passes},
	"Device.Listen":   {wrapped, wrapped, passes},

	"Listener.Addr":  {passes, passes, passes},
	"Listener.Next":  {wrapped, wrapped, passes},
	"Listener.Close": {wrapped, passes, passes},

	"Request.Device": {wrapped, wrapped, passes},
	"Request.Info":   {passes, passes, passes},
	"Request.Accept": {wrapped, wrapped, passes},
	"Request.Reject": {wrapped, passes, passes},

	"QP.Number":         {passes, passes, passes},
	"QP.MaxInline":      {passes, passes, passes},
	"QP.Connect":        {wrapped, wrapped, passes},
	"QP.Prepare":        {passes, passes, passes},
	"QP.ConnectTo":      {wrapped, wrapped, passes},
	"QP.PostSend":       {passes, wrapped, passes},
	"QP.PostRecv":       {passes, passes, passes},
	"QP.AwaitByte":      {passes, wrapped, passes},
	"QP.Disconnect":     {wrapped, passes, passes},
	"QP.Done":           {passes, wrapped, passes},
	"QP.Err":            {passes, wrapped, passes},
	"QP.Packets":        {passes, passes, passes},
	"QP.Unacknowledged": {passes, passes, passes},
	"QP.Close":          {wrapped, wrapped, passes},

	"CQ.Poll":  {passes, wrapped, passes},
	"CQ.Wait":  {passes, wrapped, passes},
	"CQ.Grow":  {passes, passes, passes},
	"CQ.Close": {passes, passes, passes},

	"SRQ.PostRecv": {passes, passes, passes},
	"SRQ.Grow":     {passes, passes, passes},
	"SRQ.Close":    {passes, passes, passes},

	"PD.Register":     {passes, wrapped, passes},
	"PD.RegisterGPU":  {passes, wrapped, passes},
	"PD.TakesDMABuf":  {passes, passes, passes},
	"PD.CreateFastMR": {passes, passes, passes},
	"PD.CreateWindow": {passes, passes, passes},
	"PD.LocalDMAKey":  {passes, passes, passes},
	"PD.CreateSRQ":    {passes, passes, passes},
	"PD.Close":        {passes, passes, passes},

	"MR.LocalKey": {passes, passes, passes},
	"MR.Remote":   {passes, passes, passes},
	"MR.Close":    {passes, passes, passes},

	"KeySlot.Key":   {passes, passes, passes},
	"KeySlot.Close": {passes, passes, passes},

	"Buffer.Bytes": {passes, passes, passes},
	"Buffer.Close": {wrapped, passes, passes},
}

var wrappers = [...]struct {
	name string
	wrap func(verbs.Device) verbs.Device
}{
	{"Guard", func(d verbs.Device) verbs.Device { return guard.New(math.MaxInt64, math.MaxInt64).Wrap(d, owner{}) }},
	{"Fault", func(d verbs.Device) verbs.Device {
		return must(fault.New(fault.Fault{Kind: fault.BadRKey, Iteration: math.MaxInt64}).Open(d))
	}},
	{"OnNewQP", func(d verbs.Device) verbs.Device { return harness.OnNewQP(d, new(stats.Packets).Watch) }},
}

// An owner is a session that has the daemon's rights, and watches nothing.
type owner struct{}

func (owner) IsGuest() bool                          { return false }
func (owner) Connecting(verbs.ConnParams)            {}
func (owner) Connected(verbs.Device, verbs.ConnInfo) {}
func (owner) Watch(context.Context, string) func()   { return func() {} }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestConformanceThroughEachWrapper(t *testing.T) {
	for _, w := range wrappers {
		t.Run(w.name, func(t *testing.T) {
			// Only RoCE has immediate data and counters.
			verbstest.Run(t, verbstest.Target{Device: w.wrap(roce.New(roce.Config{})), Addr: testenv.NeedRoCEAddr(t), ChoosesFlows: true})
		})
	}
}

func TestEachMethodIsTreatedAsListed(t *testing.T) {
	for column, w := range wrappers {
		t.Run(w.name, func(t *testing.T) {
			device := w.wrap(iwarp.New(iwarp.Config{}))
			objects, found := objectsOf(t, device), 0
			for _, name := range interfaceNames(t) {
				o, exists := objects[name]
				if !exists {
					t.Fatalf("objectsOf makes no %s", name)
				}
				for method := range o.static.Methods() {
					if !method.IsExported() {
						continue
					}
					found++
					full, got := name+"."+method.Name, treatmentOf(o.dynamic, method.Name, packageOf(reflect.TypeOf(device)))
					if listed := methods[full][column]; listed != got {
						t.Errorf("%s is listed as %q, and in truth: %s", full, listed, got)
					}
				}
			}
			testenv.Equal(t, "the number of methods listed", len(methods), found)
		})
	}
}

// interfaceNames reads the source, since reflection cannot list a package. It leaves out those of a GPU, which no device makes.
func interfaceNames(t *testing.T) (names []string) {
	for _, path := range must(filepath.Glob("*.go")) {
		for node := range ast.Preorder(must(parser.ParseFile(token.NewFileSet(), path, nil, 0))) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Name.IsExported() && !strings.HasPrefix(spec.Name.Name, "GPU") {
				if _, ok := spec.Type.(*ast.InterfaceType); ok {
					names = append(names, spec.Name.Name)
				}
			}
		}
	}
	if len(names) == 0 {
		t.Fatal("the package's source has no interface")
	}
	return names
}

// An object is an interface of package verbs, and the type that a device gives for it.
type object struct{ static, dynamic reflect.Type }

func note[T any](objects map[string]object, value T) T {
	objects[reflect.TypeFor[T]().Name()] = object{static: reflect.TypeFor[T](), dynamic: reflect.TypeOf(value)}
	return value
}

func objectsOf(t *testing.T, d verbs.Device) map[string]object {
	all, ctx := make(map[string]object), testenv.Context(t)
	note(all, d)
	buffer, pd, cq := note(all, must(d.Alloc(1))), note(all, must(d.CreatePD())), note(all, must(d.CreateCQ(1)))
	note(all, must(pd.Register(buffer.Bytes(), 0)))
	note(all, must(pd.CreateWindow()))
	note(all, must(pd.CreateSRQ(1, 1)))
	qp := note(all, must(d.CreateQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1})))
	testenv.CloseLater(t, qp)
	listener := note(all, must(d.Listen(netip.AddrPortFrom(loopback, 0))))
	testenv.CloseLater(t, listener)

	go func() { _, _ = qp.Connect(ctx, verbs.Route{Remote: listener.Addr()}, verbs.ConnParams{}) }()
	testenv.Must(t, note(all, must(listener.Next(ctx))).Reject(nil))
	<-qp.Done()
	return all
}

func packageOf(t reflect.Type) string {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath()
}

// treatmentOf tells a method that the wrapper declares from one that the compiler made for an embedded interface.
func treatmentOf(dynamic reflect.Type, name, wrapperPackage string) treatment {
	method, _ := dynamic.MethodByName(name)
	entry := method.Func.Pointer()
	file, _ := runtime.FuncForPC(entry).FileLine(entry)
	if packageOf(dynamic) != wrapperPackage || file == "<autogenerated>" {
		return passes
	}
	return wrapped
}
