package check

// ReplicaCounts checks the counts that every replicated workload has in its status, f.
func (f Field) ReplicaCounts(observedGeneration int64, replicas, ready, available int32) {
	NonNegative(f.At("observedGeneration"), observedGeneration)
	NonNegative(f.At("replicas"), replicas)
	f.At("readyReplicas").SomeReplicas(ready, replicas)
	f.At("availableReplicas").SomeReplicas(available, replicas)
	if available > ready {
		f.At("availableReplicas").Invalid(available, "cannot be greater than readyReplicas")
	}
}

// SomeReplicas checks a count of some of a workload's replicas.
func (f Field) SomeReplicas(n, replicas int32) {
	NonNegative(f, n)
	if n > replicas {
		f.Invalid(n, "cannot be greater than status.replicas")
	}
}
