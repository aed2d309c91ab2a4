package topology

// Slurm's files give the leaf of each host, and no cables.

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/krpingd/krpingd/internal/hostlist"
)

type slurmTree struct {
	// leaves has the switch of each host, by the host's name in lower case.
	leaves map[string]string
	// isDefined has the switches that have an entry, and isChild those that another switch names.
	isDefined, isChild map[string]bool
	named              int
}

// maxNamed bounds what the ranges of all entries may expand to.
const maxNamed = 1 << 21

func (t *slurmTree) expand(list string) ([]string, error) {
	if list == "" || strings.EqualFold(list, "(null)") {
		return nil, nil
	}
	if strings.HasPrefix(list, "@") {
		return nil, fmt.Errorf("%q is not a list of names", list)
	}
	names, err := hostlist.Parse(list)
	t.named += len(names)
	if t.named > maxNamed {
		return nil, fmt.Errorf("the file has more than %d names", maxNamed)
	}
	return names, err
}

// add takes one switch. A switch that has children is no leaf, although scontrol lists the nodes below it.
func (t *slurmTree) add(name, nodes, children string) error {
	if t.leaves == nil {
		t.leaves, t.isDefined, t.isChild = make(map[string]string), make(map[string]bool), make(map[string]bool)
	}
	below, err := t.expand(children)
	for _, child := range below {
		t.isChild[strings.ToLower(child)] = true
	}
	if err != nil || below != nil {
		t.isDefined[strings.ToLower(name)] = true
		return err
	}
	hosts, err := t.expand(nodes)
	if err == nil && (hosts == nil || name == "") {
		err = fmt.Errorf("the switch %q needs a name, and nodes or switches. The file may be cut short", name)
	}
	t.isDefined[strings.ToLower(name)] = true
	for _, host := range hosts {
		t.leaves[strings.ToLower(host)] = cmp.Or(t.leaves[strings.ToLower(host)], name)
	}
	return err
}

func (t *slurmTree) check() error {
	for _, child := range slices.Sorted(maps.Keys(t.isChild)) {
		if !t.isDefined[child] {
			return fmt.Errorf("it names the switch %q, and has no entry for it. The file may be cut short", child)
		}
	}
	return nil
}

// A confReader reads topology.conf, or the output of "scontrol show topology".
type confReader struct {
	tree               *slurmTree
	hasRead, hasBlocks bool
	// continued has the lines so far of an entry whose last line has ended in a backslash.
	continued []string
}

func (r *confReader) take(line string) error {
	const mostLines = 1 << 16
	line, _, _ = strings.Cut(line, "#")
	line, isContinued := strings.CutSuffix(strings.TrimRight(line, " \t"), `\`)
	r.continued = append(r.continued, line)
	if isContinued && len(r.continued) < mostLines {
		return nil
	}
	fields, values := strings.Fields(strings.Join(r.continued, "")), make(map[string]string)
	r.continued = nil
	for _, field := range fields {
		key, value, _ := strings.Cut(field, "=")
		values[strings.ToLower(key)] = strings.Trim(value, `"`)
	}
	r.hasBlocks = r.hasBlocks || values["blockname"] != ""
	if len(fields) == 0 || !strings.HasPrefix(strings.ToLower(fields[0]), "switchname=") {
		return nil
	}
	r.hasRead = true
	return r.tree.add(values["switchname"], values["nodes"], values["switches"])
}

func (r *confReader) end() error {
	if r.continued != nil && r.hasRead {
		return errors.New("its last line ends in a backslash. The file may be cut short")
	}
	return r.tree.check()
}

// readYAML takes the default topology if that is a tree, and otherwise the first tree.
func (t *slurmTree) readYAML(text io.Reader) error {
	const maxYAML = 16 << 20
	type topology struct {
		IsDefault bool `yaml:"cluster_default"`
		Tree      struct {
			Switches []struct{ Switch, Nodes, Children string }
		}
	}
	var root yaml.Node
	var all []topology
	err := yaml.NewDecoder(io.LimitReader(text, maxYAML)).Decode(&root)
	if err == nil {
		lowerKeys(&root)
		err = root.Decode(&all)
	}
	if err != nil {
		return fmt.Errorf("it is not Slurm's topology.yaml, or it is cut short: %w", err)
	}
	all = slices.DeleteFunc(all, func(one topology) bool { return len(one.Tree.Switches) == 0 })
	if len(all) == 0 {
		return errors.New("it has no tree of switches. Blocks, rings and tori do not say which switch a host has")
	}
	for _, s := range all[max(slices.IndexFunc(all, func(one topology) bool { return one.IsDefault }), 0)].Tree.Switches {
		if err := t.add(s.Switch, s.Nodes, s.Children); err != nil {
			return err
		}
	}
	return t.check()
}

func lowerKeys(node *yaml.Node) {
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 {
			child.Value = strings.ToLower(child.Value)
		}
		lowerKeys(child)
	}
}

// LeafOf returns the leaf that Slurm's files give a host, or "". The host may have a user or a domain that the files lack.
func (f *Files) LeafOf(host string) string {
	host = strings.ToLower(host[strings.LastIndexByte(host, '@')+1:])
	short, _, _ := strings.Cut(host, ".")
	return cmp.Or(f.slurm.leaves[host], f.slurm.leaves[short])
}

// CheckHosts returns an error if Slurm's files were given, and lack any of the hosts.
func (f *Files) CheckHosts(hosts []string) error {
	missing := slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return f.LeafOf(host) != "" })
	if f.slurm.leaves == nil || len(missing) == 0 {
		return nil
	}
	return fmt.Errorf("no switch has %.200s. The file is cut short, or it describes another cluster", hostlist.Compress(missing))
}
