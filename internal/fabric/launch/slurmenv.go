package launch

import (
	"os"
	"slices"
	"strings"
)

// srun reads options from variables that start with SLURM_ or SRUN_. These lists have the start of the rest of each name.
var (
	// stepVariables would change the number of tasks, limit their CPUs, bind them, or redirect their input and output.
	stepVariables = []string{
		"NTASKS", "NPROCS", "DISTRIBUTION", "DIST_PLANESIZE", "HOSTFILE", "ARBITRARY_NODELIST", "OVERCOMMIT", "SRUN_MULTI",
		"CPUS_PER_", "TRES_PER_TASK", "TRES_BIND", "CPU_BIND", "HINT", "THREADS", "NCORES_PER_SOCKET", "NSOCKETS_PER_NODE",
		"EXACT", "EXCLUSIVE", "OVERLAP", "GPUS_PER_TASK", "GPUS_PER_SOCKET", "GPU_BIND", "MEM_BIND",
		"STDINMODE", "STDOUTMODE", "STDERRMODE", "INPUT", "OUTPUT", "ERROR", "LABELIO", "UNBUFFEREDIO",
	}
	// jobVariables describe a job. A step must not inherit them, because it could ask for more than its nodes were given.
	jobVariables = []string{"MEM_PER_", "GPUS", "GRES"}
	// siteVariables say where and how a new job may run.
	siteVariables = []string{"ACCOUNT", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "CONSTRAINT", "CLUSTERS", "WCKEY", "IMMEDIATE"}
)

// slurmVariable returns the part of an entry that follows SLURM_ or SRUN_, if that part starts with a name of the lists.
func slurmVariable(entry string, lists ...[]string) (rest string, isListed bool) {
	family, rest, _ := strings.Cut(entry, "_")
	startsRest := func(start string) bool { return strings.HasPrefix(rest, start) }
	return rest, (family == "SLURM" || family == "SRUN") && slices.ContainsFunc(slices.Concat(lists...), startsRest)
}

// stepEnvironment returns a job's environment without the options that were meant for the user's own steps.
// The option --overlap would fail on a Slurm that is older than that option, so it is given as a variable.
func stepEnvironment(job []string) []string {
	env := slices.DeleteFunc(slices.Clone(job), func(entry string) bool {
		_, isListed := slurmVariable(entry, stepVariables, jobVariables)
		return isListed
	})
	return append(env, "SLURM_OVERLAP=1")
}

// jobEnvironment returns the environment for salloc, which reads srun's job options under other names.
// The last value of a variable counts, so the user's own SALLOC_ variables win.
func jobEnvironment() (env []string) {
	for _, entry := range os.Environ() {
		if rest, isListed := slurmVariable(entry, jobVariables, siteVariables); isListed {
			env = append(env, "SALLOC_"+rest)
		}
	}
	return append(env, slices.DeleteFunc(stepEnvironment(os.Environ()), func(entry string) bool {
		_, isListed := slurmVariable(strings.Replace(entry, "SALLOC_", "SLURM_", 1), stepVariables)
		return isListed
	})...)
}
