//go:build linux

// Control measures Wherry's control plane beside upstream's, one after the other
// through the same client, with durable storage on both and no nodes of their own.
// Run it from the repository's root, with upstream's binaries in $WHERRY_UPSTREAM.
// Without them it measures Wherry alone.
//
// "control growth" and "control limits" measure Wherry alone, on simulated nodes.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/wherry-k8s/wherry/test/upstream"
)

var (
	binary   = flag.String("wherry", "bin/wherry", "the program to measure")
	rounds   = flag.Int("rounds", 3, "how many times the sides take turns; the median counts")
	pods     = flag.Int("pods", 1000, "pods in the rollout")
	requests = flag.Int("requests", 2000, "requests of each verb")
	idle     = flag.Duration("idle", 15*time.Second, "how long to watch the idle cluster")
	nodes    = flag.Int("nodes", 5000, "nodes in the limits run, each with 30 pods")
	profiles = flag.String("profiles", "", "a folder in which to keep Wherry's CPU and heap profiles, when it is measured alone")
	chart    = flag.String("chart", "", "where to draw the ratios, as SVG")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer out.Flush()

	var figures []figure
	var err error
	switch what := flag.Arg(0); {
	case what == "growth":
		figures, err = growth(ctx)
	case what == "limits":
		figures, err = measure(ctx, startSimulated(*nodes), limits)
	case what != "":
		return fmt.Errorf("there is no benchmark %q: name growth, limits or none", what)
	case os.Getenv(upstream.Env) != "":
		return compare(ctx, out)
	default:
		figures, err = measure(ctx, startWherry, beside)
	}
	for _, f := range figures {
		fmt.Fprintf(out, "%s\t%.4g %s\n", f.work, f.value, f.unit)
	}
	return err
}

func compare(ctx context.Context, out io.Writer) error {
	var ourRounds, theirRounds [][]figure
	for range max(*rounds, 1) {
		ours, err := measure(ctx, startWherry, beside)
		if err != nil {
			return fmt.Errorf("Wherry: %w", err)
		}
		theirs, err := measure(ctx, startUpstream, beside)
		if err != nil {
			return fmt.Errorf("upstream: %w", err)
		}
		ourRounds, theirRounds = append(ourRounds, ours), append(theirRounds, theirs)
	}
	ours, theirs := medians(ourRounds), medians(theirRounds)
	fmt.Fprintln(out, "Work\tUpstream\tWherry\tRatio")
	var ratios []figure
	for i, f := range ours {
		ratio := "-"
		if f.value > 0 {
			ratios = append(ratios, figure{work: f.work, value: theirs[i].value / f.value})
			ratio = fmt.Sprintf("%.1f", theirs[i].value/f.value)
		}
		fmt.Fprintf(out, "%s\t%.4g %s\t%.4g %s\t%s\n", f.work, theirs[i].value, f.unit, f.value, f.unit, ratio)
	}
	if *chart == "" {
		return nil
	}
	return os.WriteFile(*chart, draw(ratios), 0o644)
}

// medians returns the median of each figure over rounds.
func medians(rounds [][]figure) []figure {
	figures := slices.Clone(rounds[0])
	for i := range figures {
		var values []float64
		for _, round := range rounds {
			values = append(values, round[i].value)
		}
		slices.Sort(values)
		figures[i].value = values[len(values)/2]
	}
	return figures
}
