module github.com/krpingd/krpingd

go 1.26.0

require (
	github.com/gopacket/gopacket v1.8.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.50.0
	pgregory.net/rapid v1.3.0
)

require (
	github.com/stretchr/testify v1.11.1 // indirect
	golang.org/x/net v0.55.0 // indirect
)
