// Package krping runs the tests of Linux's krping module over package verbs. It takes the
// module's option strings and speaks its protocol, which is also that of rping.
//
// [Parse] makes a [Test] from an option string, and [New] makes one from a [Config]. [Test.Run] runs one end of it and returns the
// verdict as an error, while [Test.Status] shows how far it has come.
//
// In one ping the client advertises a source buffer, which the server reads with RDMA, and then a
// sink buffer, into which the server writes the same bytes. The server answers each advert with a
// go-ahead message.
package krping
