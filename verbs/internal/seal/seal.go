// Package seal keeps the interfaces of package verbs from being implemented outside this module,
// so that they can gain methods without breaking anyone.
package seal

// Interface is embedded in each interface that may grow.
type Interface interface{ sealed() }

// Provider is embedded in each type that implements one.
type Provider struct{}

func (Provider) sealed() {}
