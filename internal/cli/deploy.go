package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wherry-k8s/wherry/internal/client/compose"
	"github.com/wherry-k8s/wherry/internal/client/images"
	"github.com/wherry-k8s/wherry/internal/client/manifest"
	"github.com/wherry-k8s/wherry/internal/client/ops"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

// deployCommand holds the flags of deploy, and what it has read.
type deployCommand struct {
	*cobra.Command
	connection
	options ops.DeployOptions
	files   []string
	settle  time.Duration
	prune   bool
	output  format

	project *compose.Project // nil unless there is a compose file
	objects []manifest.Object
}

func newDeploy() *cobra.Command {
	d := &deployCommand{}
	d.Command = &cobra.Command{
		Use:   "deploy -f FILE|DIR|-",
		Short: "Apply manifests or a compose file, follow the rollouts, and roll back if one fails",
		Long: `Check every object, apply them in dependency order, and follow each rollout.

If one fails, say why, and return the workloads that were changed to their last
good revisions. What cannot heal by waiting fails early.

A compose file is built, pushed and deployed to a namespace of the project's name.`,
		Example: `  wherry deploy -f compose.yaml
  wherry deploy -f manifests/ -n staging --timeout 2m --prune
  wherry deploy -f compose.yaml --dry-run -o yaml
  helm template ./chart | wherry deploy -f - --dry-run`,
		Args: func(_ *cobra.Command, args []string) error {
			switch {
			case len(args) > 0:
				return fmt.Errorf("each file or folder needs its own -f, as in -f %s", args[0])
			case len(d.files) == 0:
				return errors.New("give the manifests with -f FILE, -f DIR, or -f - for standard input")
			case d.output != "" && !d.options.DryRun:
				return errors.New("-o prints the manifests in place of applying them, and so needs --dry-run")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	f, o := d.Flags(), &d.options
	f.StringArrayVarP(&d.files, "filename", "f", nil, "compose file, file or folder of manifests, or - for standard input; may be repeated")
	f.DurationVar(&d.settle, "settle", 0,
		fmt.Sprintf("how long new pods must stay up (default %s, or none if they have probes or minReadySeconds)", ops.DefaultSettle))
	f.BoolVar(&o.Canary, "canary", false, "try each Deployment's new revision on a share of the traffic first, and stop it if it is worse")
	f.BoolVar(&o.NoRollback, "no-rollback", false, "leave a failed rollout as it is")
	f.BoolVar(&d.prune, "prune", false, "delete what an earlier deploy of the same files made and they no longer hold, but for volumes")
	d.output.addTo(d.Command)
	addWriteFlags(d.Command, &o.DryRun, &o.Timeout, "the rollouts")
	_ = d.MarkFlagFilename("filename", "yaml", "yml", "json") // the flag exists

	deploy := d.connection.command(d.Command, d.deploy).RunE
	d.RunE = func(cmd *cobra.Command, args []string) error {
		if err := d.read(); err != nil {
			return nothingApplied(err)
		} else if d.output != "" {
			return d.print()
		}
		return deploy(cmd, args)
	}
	return d.Command
}

func nothingApplied(err error) error { return fmt.Errorf("%w\nNothing was applied.", err) }

// read also chooses the namespace of a project.
func (d *deployCommand) read() error {
	var stdin []byte
	if slices.Contains(d.files, "-") {
		var err error
		if stdin, err = io.ReadAll(io.LimitReader(d.InOrStdin(), manifest.MaxBytes+1)); err != nil {
			return err
		}
	}
	files, others, err := compose.Find(d.files, stdin)
	if err != nil {
		return err
	}
	if d.objects, err = manifest.Read(bytes.NewReader(stdin), others...); err != nil || len(files) == 0 {
		return err
	}
	if d.project, err = compose.Load(d.Context(), files); err == nil && d.namespace == "" {
		d.namespace = d.project.Namespace()
	}
	return err
}

// convert shows each of the project's warnings once, however often it is called.
func (d *deployCommand) convert(target compose.Target) ([]manifest.Object, error) {
	target.Namespace, target.DryRun = d.namespace, d.options.DryRun
	objects, err := d.project.Convert(target)
	for _, warning := range d.project.NewWarnings() {
		terminal.New(d.ErrOrStderr()).Say("Warning: %s", warning)
	}
	return objects, err
}

// print needs no cluster.
func (d *deployCommand) print() error {
	if d.project != nil {
		objects, err := d.convert(compose.Target{Images: d.project.Unbuilt()})
		if err != nil {
			return err
		}
		d.objects = append(objects, d.objects...)
	}
	manifest.Sort(d.objects)
	var objects []*unstructured.Unstructured
	for _, obj := range d.objects {
		objects = append(objects, obj.Unstructured)
	}
	return d.output.printAll(d.OutOrStdout(), objects, true)
}

func (d *deployCommand) deploy(ctx context.Context, c *ops.Client, _ []string) error {
	o := d.options
	o.OneNamespace = d.Flags().Changed("namespace")
	if d.Flags().Changed("settle") {
		o.Settle = &d.settle
	}
	if d.project != nil {
		return d.deployProject(ctx, c, o)
	}
	o.Origin = ops.FromFiles(d.files)
	if d.prune && o.Origin == nil {
		return nothingApplied(errors.New("--prune cannot tell which earlier deploy was of the same files as a pipe: write them to a file"))
	}
	if d.prune {
		o.Prunes = func(map[string]string) bool { return true }
	}
	return c.Deploy(ctx, d.objects, o)
}

func (d *deployCommand) deployProject(ctx context.Context, c *ops.Client, o ops.DeployOptions) error {
	site, err := c.Survey(ctx)
	if err != nil {
		return nothingApplied(err)
	}
	target := compose.Target{Foreign: site.Foreign, Claims: site.Claims, OtherIngress: site.OtherIngress, Images: d.project.Unbuilt()}
	objects, err := d.convert(target) // so that no mistake has to wait for a build
	if err == nil && len(target.Images) > 0 && !o.DryRun {
		if target.Images, err = d.build(ctx); err == nil {
			objects, err = d.convert(target)
		}
	}
	if err != nil {
		return nothingApplied(err)
	}
	if site.Exists {
		objects = slices.DeleteFunc(objects, func(obj manifest.Object) bool { return obj.GetKind() == "Namespace" })
	}
	// What a service no longer has, such as a published port, always goes. A whole service goes only when that is asked for.
	o.Origin = ops.FromProject(d.project.Namespace())
	o.Prunes = func(labels map[string]string) bool {
		return d.project.Active(labels) || d.prune && !d.project.Dormant(labels)
	}
	return c.Deploy(ctx, append(objects, d.objects...), o)
}

// build returns the names of the project's images, once they have been built and pushed.
func (d *deployCommand) build(ctx context.Context) (map[string]string, error) {
	config, _ := d.restConfig() // The command's client was made from it.
	cluster, err := images.New(config)
	if err != nil {
		return nil, err
	}
	return d.project.Build(ctx, cluster, d.ErrOrStderr())
}
