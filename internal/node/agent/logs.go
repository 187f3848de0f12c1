package agent

import "github.com/wherry-k8s/wherry/internal/base/logapi"

// LoggedRuns implements nodeapi.Agent.
func (a *Agent) LoggedRuns(namespace string) (runs []logapi.Run) {
	if a.can.LogKeeper != nil {
		a.whileOpen(func() { runs = a.can.LogKeeper.LoggedRuns(namespace) })
	}
	return runs
}
