// Command cyclonus runs every case that Cyclonus generates against the cluster in $KUBECONFIG, over
// TCP and UDP, and fails unless all of them pass.
//
// The cases, the expected results and the comparison are Cyclonus' own. Its command is not used, since
// that makes one exec for each probe, where its library can make one for each pod, and succeeds whatever it finds.
package main

import (
	"flag"
	"fmt"
	"log"
	"slices"
	"strings"

	"github.com/mattfenwick/cyclonus/pkg/connectivity"
	"github.com/mattfenwick/cyclonus/pkg/connectivity/probe"
	"github.com/mattfenwick/cyclonus/pkg/generator"
	"github.com/mattfenwick/cyclonus/pkg/kube"
	"github.com/mattfenwick/cyclonus/pkg/utils"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
)

func main() {
	tags := flag.String("include", "", "run only the cases with one of these tags, separated by spaces")
	flag.Parse()
	utils.DoOrDie(utils.SetUpLogger("error"))
	utils.DoOrDie(generator.ValidateTags(strings.Fields(*tags)))

	cluster, err := kube.NewKubernetesForContext("")
	utils.DoOrDie(err)
	cluster.RestConfig.QPS = -1
	cluster.ClientSet = kubernetes.NewForConfigOrDie(cluster.RestConfig)

	const batch, allowDNS, ignoreLoopback, podTimeoutSeconds = true, true, false, 300
	namespaces, protocols := []string{"x", "y", "z"}, []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP}
	resources, err := probe.NewDefaultResources(cluster, namespaces, []string{"a", "b", "c"}, []int{80, 81}, protocols,
		nil, podTimeoutSeconds, batch, "")
	utils.DoOrDie(err)
	inBlocks, err := resources.GetPod("z", "c")
	utils.DoOrDie(err)
	interpreter := connectivity.NewInterpreter(cluster, resources, &connectivity.InterpreterConfig{
		ResetClusterBeforeTestCase: true, VerifyClusterStateBeforeTestCase: true, BatchJobs: batch,
		KubeProbeRetries: 1, PerturbationWaitSeconds: 1, IgnoreLoopback: ignoreLoopback,
	})

	cases := generator.NewTestCaseGenerator(allowDNS, inBlocks.IP, namespaces, strings.Fields(*tags), nil).GenerateTestCases()
	var passed, retried int
	for i, c := range cases {
		result := interpreter.ExecuteTestCase(c)
		if result.Err != nil || !result.Passed(ignoreLoopback) {
			fmt.Printf("FAIL %d: %s\n", i+1, c.Description)
			new(connectivity.Printer).PrintTestCaseResult(result)
			continue
		}
		passed++
		if slices.ContainsFunc(result.Steps, func(s *connectivity.StepResult) bool { return len(s.KubeProbes) > 1 }) {
			retried++
		}
		fmt.Printf("ok %d: %s\n", i+1, c.Description)
	}
	fmt.Printf("%d of %d cases passed, %d of them at a second probe\n", passed, len(cases), retried)
	if passed < len(cases) {
		log.Fatal("some cases failed")
	}
}
