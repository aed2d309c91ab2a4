package hostlist

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	// sinfo --long prints the date above its table.
	dateOfSinfo = regexp.MustCompile(`^[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}$`)
	columnTitle = regexp.MustCompile(`^[A-Z][A-Z_:/()-]*$`)
	// hostsTitle is the title of the column of hosts in the output of sinfo, kubectl and bhosts.
	hostsTitle = regexp.MustCompile(`^(NODELIST|HOSTNAMES?|HOST_NAME|NAME)$`)

	// Slurm may add a sign or flags to a state, as in down* and idle+drain.
	slurmState = regexp.MustCompile(`(?i)^(alloc(ated)?|block(ed)?|comp(leting)?|down|drain(ed|ing)?|drng|fail(ing|g)?|futr|future|` +
		`idle|inval|maint|mix(ed)?|npc|perfctrs|planned|plnd|pow(er(ed|ing)?)?_(dn|down|up)|boot|reboot(_\w+)?|resv|reserved|unk(nown)?)` +
		`(\+\w+)*[*~#!%$@^+-]?$`)
	partitionState  = regexp.MustCompile(`^(up|down|drain|inact|inactive)$`)
	timeLimit       = regexp.MustCompile(`^(infinite|(\d+-)?\d+(:\d\d)+)$`)
	kubernetesState = regexp.MustCompile(`^(Ready|NotReady|Unknown)(,SchedulingDisabled)?$`)
	// These are the states of PBS and LSF.
	batchState     = regexp.MustCompile(`^(free|busy|offline|job-(exclusive|busy|sharing)|state-unknown|ok|closed(_\w+)?|unavail|unreach)$`)
	kubeletVersion = regexp.MustCompile(`^v\d+\.\d+`)
)

func isNodeState(word string) bool {
	return slurmState.MatchString(word) || kubernetesState.MatchString(word) || batchState.MatchString(word)
}

func isTableHead(n line) bool {
	return all(n.fields, columnTitle.MatchString) && slices.ContainsFunc(n.fields, hostsTitle.MatchString)
}

// A table has the places of the columns that matter. Other columns may be empty or have blanks in them.
type table struct {
	titles []string
	// nodes is the place of the column NODES, or -1.
	hosts, nodes int
	// The output of sinfo may have a column RESERVATION that is empty, or a column REASON that has blanks.
	mayLackOne, mayHaveMore bool
}

func (l *list) addTable(head line, rows []line) error {
	titles := head.fields
	t := table{
		titles: titles, hosts: slices.Index(titles, "NODELIST"), nodes: slices.Index(titles, "NODES"),
		mayLackOne: slices.Contains(titles, "RESERVATION"), mayHaveMore: slices.Contains(titles, "REASON"),
	}
	if t.hosts < 0 {
		t.hosts = slices.IndexFunc(titles, hostsTitle.MatchString)
	}
	if t.hosts > 0 && titles[t.hosts] == "NAME" { // as after NAMESPACE or JOBID
		return head.fail(fmt.Errorf("the column NAME follows %.60q, so it may not name hosts: print only the hosts", titles[0]))
	}
	for _, row := range rows {
		if slices.Equal(row.fields, titles) || dateOfSinfo.MatchString(row.text) { // as where two tables were joined
			continue
		}
		if err := l.addRow(t, cellsOf(row)); err != nil {
			return row.fail(err)
		}
	}
	return nil
}

// cellsOf ends a row at a comment, but not at the # with which Slurm marks a node that is powering up, as in idle#.
func cellsOf(row line) []string {
	cells := strings.Fields(row.whole)
	for i, cell := range cells {
		if start, _, hasMark := strings.Cut(cell, "#"); hasMark && (i == 0 || !slurmState.MatchString(cell)) {
			return append(cells[:i], strings.Fields(start)...)
		}
	}
	return cells
}

func (l *list) addRow(t table, cells []string) error {
	extra, last := len(cells)-len(t.titles), cells[len(cells)-1]
	switch {
	case extra < 0 && (last == "n/a" || last == "0/0/0/0"): // a partition with no nodes
		return nil
	case extra == 0 && t.nodes >= 0 && count.MatchString(cells[t.nodes]):
		return l.addCounted(cells[t.hosts], cells[t.nodes])
	case extra == 0, t.hosts == 0 && len(t.titles) > 1 && len(cells) > 1 && extra >= -1:
		return l.addWords(splitList(cells[t.hosts]))
	case t.hosts == len(t.titles)-1 && (extra == -1 && t.mayLackOne || extra > 0 && t.mayHaveMore):
		return l.addWords(splitList(last))
	}
	return fmt.Errorf("the line has %d columns and the heading has %d: print only the names of the hosts", len(cells), len(t.titles))
}

// addCounted checks the number of hosts, because sinfo cuts a list to the width of its column.
func (l *list) addCounted(hosts, nodes string) error {
	before := l.named
	if err := l.addWords(splitList(hosts)); err != nil {
		return err
	}
	if found := l.named - before; fmt.Sprint(found) != nodes {
		return fmt.Errorf("%.60q has %d hosts, and the column NODES says %.20s: give sinfo a wider column", hosts, found, nodes)
	}
	return nil
}

// hostsOfRow recognises a row of a table that has no heading, and returns its list of hosts.
func hostsOfRow(f []string) (hosts string, isRow bool) {
	switch {
	case len(f) == 1: // kubectl get nodes -o name
		return strings.CutPrefix(f[0], "node/")
	case len(f) >= 5 && kubernetesState.MatchString(f[1]) && kubeletVersion.MatchString(f[4]): // kubectl get nodes --no-headers
		return f[0], true
	case len(f) == 5 && isPartition(f) && f[3] == "0": // sinfo --noheader, for a partition with no nodes
		return "", true
	case len(f) == 6 && isPartition(f): // sinfo --noheader
		return f[5], true
	case len(f) >= 4 && count.MatchString(f[1]) && slurmState.MatchString(f[3]): // sinfo --Node --noheader
		return f[0], true
	case (len(f) == 3 || len(f) == 4) && count.MatchString(f[1]) && isQueueOn(f[2], f[0]): // Grid Engine's PE_HOSTFILE
		return f[0], true
	}
	return "", false
}

func isPartition(f []string) bool {
	return partitionState.MatchString(f[1]) && timeLimit.MatchString(f[2])
}

// isQueueOn reports whether a word is QUEUE@HOST for that host, with or without its domain.
func isQueueOn(word, host string) bool {
	_, queueHost, _ := strings.Cut(word, "@")
	queueHost, _, _ = strings.Cut(queueHost, ".")
	host, _, _ = strings.Cut(host, ".")
	return queueHost != "" && strings.EqualFold(queueHost, host)
}
