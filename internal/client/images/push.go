package images

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/base/imagearchive"
	"github.com/wherry-k8s/wherry/internal/client/terminal"
)

const (
	// An upload is sent once it is this long, compressed. That keeps it an ordinary request, within the API's limits.
	uploadBytes = 1 << 20
	// maxTries is how often in a row a push may fail without the cluster gaining a byte. The waits add up to 32 s.
	maxTries   = 8
	firstPause = 250 * time.Millisecond
)

// Push sends the cluster the layers that it lacks of the images in an archive, which is what
// `docker save` writes or an OCI layout. With a name, the archive must hold one image, which gets that name.
// It keeps the archive in a temporary directory meanwhile.
func (c *Client) Push(ctx context.Context, archive io.Reader, name string, progress io.Writer) error {
	architecture, err := c.architecture(ctx)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "wherry-push-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	entries, err := imagearchive.Read(archive, dir, imagearchive.PlatformsOf(architecture, "armv7l"), name)
	if err != nil {
		return err
	}
	screen := terminal.New(progress)
	defer screen.Draw(nil)
	var pushes []*push
	for _, e := range entries {
		for _, name := range e.Names {
			p := &push{Client: c, screen: screen}
			if err := p.prepare(e.Image, name); err != nil {
				return err
			}
			pushes = append(pushes, p)
		}
	}
	for _, p := range pushes {
		if err := p.run(ctx); err != nil {
			return fmt.Errorf("cannot push %s: %w", p.name, err)
		}
	}
	return nil
}

// push gives one image one name.
type push struct {
	*Client
	screen  *terminal.Screen
	name    string
	config  []byte
	digests []string
	layers  []v1.Layer

	plan imageapi.Plan // the latest
	sent int64
	// resent has the layers that have been sent again from their start, after a damaged remainder of an earlier push.
	resent []string
}

func (p *push) prepare(image v1.Image, name string) (err error) {
	if p.name, err = imageapi.FullName(name); err != nil {
		return err
	}
	if p.config, err = image.RawConfigFile(); err != nil {
		return err
	}
	config, err := imageapi.ParseConfig(p.config)
	if err != nil {
		return err
	}
	p.digests = config.Layers
	if p.layers, err = image.Layers(); err == nil && len(p.layers) != len(p.digests) {
		err = fmt.Errorf("the image has %d layers, and its configuration lists %d", len(p.layers), len(p.digests))
	}
	return err
}

func (p *push) run(ctx context.Context) error {
	var planned []imageapi.Plan // since the last progress
	for {
		err := p.try(ctx)
		if err == nil || !worthRetrying(err) || ctx.Err() != nil {
			return err
		}
		if len(planned) > 0 && advanced(planned[len(planned)-1], p.plan) {
			planned = nil
		}
		planned = append(planned, p.plan)
		if len(planned) == maxTries {
			return fmt.Errorf("%w; the same command resumes the push", err)
		}
		p.screen.Draw(nil)
		p.screen.Say("Trying again: %v", err)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(firstPause << (len(planned) - 1)):
		}
	}
}

// advanced reports whether the cluster has more of the image than it had.
func advanced(from, to imageapi.Plan) bool {
	if len(from.Missing) != len(to.Missing) || len(to.Missing) == 0 {
		return len(to.Missing) < len(from.Missing)
	}
	return to.Missing[0].Size > from.Missing[0].Size
}

func worthRetrying(err error) bool {
	return errors.As(err, new(cut)) || apierrors.IsConflict(err) || apierrors.IsTooManyRequests(err) ||
		apierrors.IsServiceUnavailable(err) || apierrors.IsTimeout(err)
}

func (p *push) try(ctx context.Context) error {
	var plan imageapi.Plan
	if err := p.ask(ctx, http.MethodPost, imageapi.PlanPath, url.Values{"name": {p.name}}, p.config, &plan); err != nil {
		return err
	}
	p.plan = plan
	for _, layer := range plan.Missing {
		if err := p.sendLayer(ctx, layer); err != nil {
			return err
		}
	}
	var commit imageapi.Commit
	if err := p.do(ctx, http.MethodPost, imageapi.CommitPath, p.query(), p.config, &commit); err != nil {
		return err
	}
	p.report(commit)
	return nil
}

func (p *push) query() url.Values { return url.Values{"name": {p.name}, "node": {p.plan.Node}} }

func (p *push) sendLayer(ctx context.Context, arrived imageapi.Layer) error {
	i := slices.Index(p.digests, arrived.Digest)
	if i < 0 {
		return errors.New("the server asks for a layer that the image does not have")
	}
	label, before := fmt.Sprintf("Layer %d of %d", i+1, len(p.digests)), p.sent
	show := func(state string) {
		p.screen.Draw([]terminal.Line{{{Text: label + ": " + terminal.Size(p.sent-before) + state}}})
	}
	if arrived.Size > 0 {
		p.screen.Say("%s: resuming after %s", label, terminal.Size(arrived.Size))
	}
	query := p.query()
	query.Set("layer", arrived.Digest)
	if err := p.upload(ctx, p.layers[i], query, arrived.Size, func() { show(" sent") }); err != nil {
		return err
	}
	show(" sent, unpacking")
	err := p.do(ctx, http.MethodPost, imageapi.UnpackPath, query, nil, nil)
	if apierrors.IsInvalid(err) && arrived.Size > 0 && !slices.Contains(p.resent, arrived.Digest) {
		p.resent = append(p.resent, arrived.Digest)
		return p.sendLayer(ctx, imageapi.Layer{Digest: arrived.Digest})
	} else if err != nil {
		return fmt.Errorf("layer %d of the archive: %w", i+1, err)
	}
	p.screen.Draw(nil)
	p.screen.Say("%s: %s sent", label, terminal.Size(p.sent-before))
	return nil
}

// upload sends a layer from an offset. Each piece is compressed alone, so a push can resume at any byte.
func (p *push) upload(ctx context.Context, layer v1.Layer, query url.Values, offset int64, progressed func()) error {
	tar, err := layer.Uncompressed()
	if err != nil {
		return unreadable(err)
	}
	defer tar.Close()
	if _, err := io.CopyN(io.Discard, tar, offset); errors.Is(err, io.EOF) {
		return nil // More has arrived than there is, which unpacking finds out.
	} else if err != nil {
		return unreadable(err)
	}
	packer, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // the level is valid
	for ended := false; !ended; {
		var piece bytes.Buffer // A request that has failed may still be reading the last one.
		packer.Reset(&piece)
		query.Set("offset", strconv.FormatInt(offset, 10))
		for limit := offset + imageapi.MaxPieceBytes; !ended && offset < limit && piece.Len() < uploadBytes; {
			n, err := io.CopyN(packer, tar, min(128<<10, limit-offset))
			offset, ended = offset+n, errors.Is(err, io.EOF)
			if err != nil && !ended {
				return unreadable(err)
			}
		}
		if err := packer.Close(); err != nil {
			return err
		}
		if err := p.ask(ctx, http.MethodPut, imageapi.UploadPath, query, piece.Bytes(), nil); err != nil {
			return err
		}
		p.sent += int64(piece.Len())
		progressed()
	}
	return nil
}

func unreadable(err error) error { return fmt.Errorf("a layer in the archive cannot be read: %w", err) }

func (p *push) report(commit imageapi.Commit) {
	how := terminal.Size(p.sent) + " sent"
	switch {
	case p.plan.Node == "":
		how = "the nodes are simulated, and need no layers"
	case p.sent == 0:
		how = "the cluster had every layer"
	}
	p.screen.Say("Pushed %s (%.6x): %s", p.name, sha256.Sum256(p.config), how)
	if commit.Pods+commit.Kept > 0 {
		p.screen.Say("Pods (%d) and revisions (%d) keep the image that they have. `kubectl rollout restart` moves a workload to this one.",
			commit.Pods, commit.Kept)
	}
	for _, warning := range commit.Warnings {
		p.screen.Say("Warning: %s", warning)
	}
}
