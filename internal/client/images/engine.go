package images

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
)

// PushFromEngine pushes an image of Docker's, or else of Podman's, under a name.
func (c *Client) PushFromEngine(ctx context.Context, image, name string, progress io.Writer) error {
	if _, err := imageapi.FullName(name); err != nil {
		return fmt.Errorf("there is no file %q, and %w", image, err)
	}
	reasons := []string{fmt.Sprintf("there is no file %q", image)}
	for _, engine := range []string{"docker", "podman"} {
		if _, err := exec.LookPath(engine); err != nil {
			continue
		}
		var complaint bytes.Buffer
		inspect := exec.CommandContext(ctx, engine, "image", "inspect", "--", image)
		inspect.Stderr = &complaint
		if err := inspect.Run(); err != nil {
			reasons = append(reasons, fmt.Sprintf("%s says: %s", engine, said(&complaint, err)))
			continue
		}
		if full, _ := imageapi.FullName(image); strings.HasSuffix(full, ":latest") && !imageapi.IsID(image) {
			image = strings.TrimSuffix(image, ":latest") + ":latest" // Without a tag, Docker saves every one.
		}
		return c.pushOutput(ctx, exec.CommandContext(ctx, engine, "save", "--", image), name, progress)
	}
	if len(reasons) == 1 {
		reasons = append(reasons, "neither docker nor podman is installed to take an image of that name from")
	}
	return errors.New(strings.Join(reasons, ", and "))
}

func (c *Client) pushOutput(ctx context.Context, save *exec.Cmd, name string, progress io.Writer) error {
	out := &output{cmd: save}
	save.Stderr = &out.complaint
	var err error
	if out.Reader, err = save.StdoutPipe(); err != nil {
		return err
	}
	if err := save.Start(); err != nil {
		return err
	}
	err = c.Push(ctx, out, name, progress)
	if !out.ended {
		_, _ = save.Process.Kill(), save.Wait() // it has lost its reader
	}
	return cmp.Or(out.failure, err)
}

// output is what a command writes. If the command fails, so does the last Read.
type output struct {
	io.Reader
	cmd       *exec.Cmd
	complaint bytes.Buffer
	ended     bool
	failure   error
}

func (o *output) Read(p []byte) (int, error) {
	if o.ended {
		return 0, cmp.Or(o.failure, io.EOF)
	}
	n, err := o.Reader.Read(p)
	if err != nil {
		o.ended = true
		if err := o.cmd.Wait(); err != nil {
			o.failure = fmt.Errorf("%s: %s", strings.Join(o.cmd.Args, " "), said(&o.complaint, err))
		}
	}
	return n, cmp.Or(o.failure, err)
}

func said(complaint *bytes.Buffer, exit error) string {
	return cmp.Or(strings.TrimSpace(complaint.String()), exit.Error())
}
