package topology

// ibnetdiscover gives the cables of an InfiniBand subnet, and dump_fts gives each switch's port for each LID.
// Hosts are matched by the GUIDs of their ports, because many adapters have no name, or all have the same name.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

type subnet struct {
	// nodes and tables are by the GUID of the node.
	nodes  map[uint64]*ibNode
	tables map[uint64][]uint8
}

type ibNode struct {
	name     string
	isSwitch bool
	ports    map[int]ibPort
}

// An ibPort has the far end of its cable. Only the port of an adapter has a GUID.
type ibPort struct {
	guid, peer uint64
	peerPort   int
}

var (
	nodeLine  = regexp.MustCompile(`(?i)^(switch|ca|rt)\s+\d+\s+"[shr]-([0-9a-f]{1,16})"(?:\s*#\s*"(.*)")?`)
	portLine  = regexp.MustCompile(`(?i)^\[(\d{1,3})\](?:\[ext \d+\])?(?:\(([0-9a-f]{1,16})\))?\s*"[shr]-([0-9a-f]{1,16})"\[(\d{1,3})\]`)
	tableLine = regexp.MustCompile(`(?i)^unicast lids .*? guid 0x([0-9a-f]{1,16})\b`)
	countLine = regexp.MustCompile(`(?i)^\d+ (valid )?lids dumped`)
)

// A toolReader reads the output of both tools.
type toolReader struct {
	*subnet
	hasRead bool
	node    *ibNode
	// table is the switch whose table is being read, if isInTable is set.
	table     uint64
	isInTable bool
}

// number takes digits that a pattern has matched.
func number(digits string, base int) uint64 {
	n, _ := strconv.ParseUint(digits, base, 64)
	return n
}

func (r *toolReader) take(line string) (isTaken bool, _ error) {
	if r.isInTable && r.takeRoute(line) {
		return true, nil
	}
	if r.nodes == nil {
		r.nodes, r.tables = make(map[uint64]*ibNode), make(map[uint64][]uint8)
	}
	if m := portLine.FindStringSubmatch(line); m != nil && r.node != nil {
		r.node.ports[int(number(m[1], 10))] = ibPort{guid: number(m[2], 16), peer: number(m[3], 16), peerPort: int(number(m[4], 10))}
	} else if m := nodeLine.FindStringSubmatch(line); m != nil {
		r.node, r.hasRead = &ibNode{name: m[3], isSwitch: strings.EqualFold(m[1], "switch"), ports: make(map[int]ibPort)}, true
		r.nodes[number(m[2], 16)] = r.node
	} else if m := tableLine.FindStringSubmatch(line); m != nil {
		const mostSwitches = 1 << 13
		if r.isInTable {
			return true, r.tableCutShort()
		} else if len(r.tables) >= mostSwitches {
			return true, fmt.Errorf("there are more than %d forwarding tables", mostSwitches)
		}
		r.table, r.isInTable, r.hasRead = number(m[1], 16), true, true
		r.tables[r.table] = nil
	} else if countLine.MatchString(line) {
		r.isInTable = false
	} else {
		return false, nil
	}
	return true, nil
}

// takeRoute uses no pattern, because a large subnet has millions of these lines.
func (r *toolReader) takeRoute(line string) bool {
	const lidDigits, portDigits = len("0x0000"), len("000")
	if len(line) <= lidDigits || !strings.EqualFold(line[:2], "0x") {
		return false
	}
	rest := strings.TrimLeft(line[lidDigits:], " \t")
	lid, badLID := strconv.ParseUint(line[2:lidDigits], 16, 16)
	port, badPort := strconv.ParseUint(rest[:min(len(rest), portDigits)], 10, 8)
	if badLID != nil || badPort != nil {
		return false
	}
	table := r.tables[r.table]
	table = append(table, make([]uint8, max(int(lid)+1-len(table), 0))...)
	table[lid], r.tables[r.table] = uint8(port), table
	return true
}

func (r *toolReader) tableCutShort() error {
	return fmt.Errorf("the forwarding table of the switch 0x%016x has no end. The file is cut short", r.table)
}

// end checks that each cable is listed at both of its ends.
func (r *toolReader) end() error {
	if r.isInTable {
		return r.tableCutShort()
	}
	for _, guid := range slices.Sorted(maps.Keys(r.nodes)) {
		node := r.nodes[guid]
		if len(node.ports) == 0 {
			return fmt.Errorf("the node 0x%016x has no cable. The file is cut short", guid)
		}
		for _, port := range slices.Sorted(maps.Keys(node.ports)) {
			own := node.ports[port]
			if peer := r.nodes[own.peer]; peer == nil || peer.ports[own.peerPort].peer != guid {
				return fmt.Errorf("port %d of %q leads to the node 0x%016x, which does not list that cable. The file is cut short",
					port, node.name, own.peer)
			}
		}
	}
	return nil
}

func (s *subnet) checkTables() error {
	if len(s.tables) > 0 && len(s.nodes) == 0 {
		return errors.New("the output of dump_fts has no cables: also give the output of ibnetdiscover with --topology")
	}
	for _, guid := range slices.Sorted(maps.Keys(s.tables)) {
		node := s.nodes[guid]
		if node == nil {
			return fmt.Errorf("dump_fts has the switch 0x%016x, and ibnetdiscover does not. The files describe different clusters", guid)
		}
		for _, port := range node.ports {
			if _, hasTable := s.tables[port.peer]; !hasTable && s.nodes[port.peer].isSwitch {
				return fmt.Errorf("the switch %q has no forwarding table. The output of dump_fts is cut short", s.nodes[port.peer].name)
			}
		}
	}
	return nil
}

// HasInfiniBand reports whether the output of ibnetdiscover was given.
func (f *Files) HasInfiniBand() bool { return len(f.infiniBand.nodes) > 0 }

// InfiniBand returns the graph for the ends that have these port GUIDs. It has only the switches that those ends can reach.
func (f *Files) InfiniBand(guids []uint64) *Graph {
	s, g := &f.infiniBand, &Graph{links: make(map[Link]bool)}
	leaves, index := make(map[uint64]uint64), make(map[uint64]int)
	for _, node := range s.nodes {
		for _, port := range node.ports {
			if !node.isSwitch && s.nodes[port.peer].isSwitch {
				leaves[port.guid] = port.peer
			}
		}
	}
	var queue []uint64
	switchOf := func(guid uint64) int {
		if _, isKnown := index[guid]; !isKnown {
			index[guid], queue = len(queue), append(queue, guid)
		}
		return index[guid]
	}
	for _, guid := range guids {
		leaf := Unknown
		if at, isThere := leaves[guid]; isThere {
			leaf = switchOf(at)
		}
		g.Leaves = append(g.Leaves, leaf)
	}
	uses := make(map[string]int)
	for from := 0; from < len(queue); from++ { //nolint:intrange // The queue grows.
		node := s.nodes[queue[from]]
		uses[node.name]++
		for _, port := range slices.Sorted(maps.Keys(node.ports)) {
			if far := node.ports[port]; s.nodes[far.peer].isSwitch {
				g.links[Link{From: from, To: switchOf(far.peer), FromPort: port, ToPort: far.peerPort}] = true
			}
		}
	}
	for _, guid := range queue {
		name := s.nodes[guid].name
		if uses[name] > 1 || name == "" { // Unmanaged switches all have their maker's name.
			name = fmt.Sprintf("%s (0x%016x)", cmp.Or(name, "switch"), guid)
		}
		g.Switches = append(g.Switches, Switch{Name: name})
		if len(s.tables) > 0 {
			g.routes = append(g.routes, s.tables[guid])
		}
	}
	return g.finish()
}

// HasRoutes reports whether [Graph.Route] can know any path.
func (g *Graph) HasRoutes() bool { return g.routes != nil }

// Route follows the forwarding tables from one end to another, which has that LID. It returns nil if they lead elsewhere.
func (g *Graph) Route(from, to, lid int) (path Path) {
	const mostHops = 16
	at := g.Leaves[from]
	for at != g.Leaves[to] {
		if !g.HasRoutes() || at == Unknown || lid >= len(g.routes[at]) || len(path) == mostHops {
			return nil
		}
		i := slices.IndexFunc(g.next[at], func(l Link) bool { return l.FromPort == int(g.routes[at][lid]) })
		if i < 0 {
			return nil
		}
		path, at = append(path, g.next[at][i]), g.next[at][i].To
	}
	return path
}
