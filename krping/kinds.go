package krping

// Role is which end of a test this is.
type Role string

// The roles.
const (
	Client Role = "client"
	Server Role = "server"
)

// MemMode is how a test registers its buffers.
type MemMode string

// The values of mem_mode.
const (
	FastReg MemMode = "fastreg" // a new key for each advert
	MR      MemMode = "mr"      // each buffer registered once
	Window  MemMode = "mw"      // a window bound for each advert
	DMA     MemMode = "dma"     // one key over all of the test's buffers
)

// Kind is which test to run.
type Kind string

// The tests. Ping runs unless an option names another.
const (
	Ping         Kind = "ping"
	ReadLatency  Kind = "rlat"
	WriteLatency Kind = "wlat"
	Bandwidth    Kind = "bw"
	FastRegLoop  Kind = "fr"
)

// checksData reports whether this end compares the data that it gets. The client of a ping always compares its echo.
func (c *config) checksData() bool { return c.validate || c.role == Client && c.kind() == Ping }
