// Command build compiles the CUDA sources into the images that package kernels embeds.
//
// It rebuilds the images whose sources or flags changed, and records their hashes in the manifest.
// With -check it writes nothing: it fails if any image is stale, and compiles a sample to see that
// the committed bytes are what the sources give.
package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/moe/moe/internal/kernels"
	_ "github.com/moe/moe/kernels" // embeds the images
)

func main() {
	log.SetFlags(0)
	check := flag.Bool("check", false, "verify the images instead of rebuilding them")
	only := flag.String("only", "*", "rebuild only the images that match, such as 'q4_k.hopper.*'; the others stay stale")
	flag.Parse()
	folder, err := exec.Command("go", "list", "-f", "{{.Dir}}", "github.com/moe/moe/kernels").Output()
	if err != nil {
		log.Fatalf("finding the kernels: %v", err)
	}
	if root := strings.TrimSpace(string(folder)); *check {
		err = verify(root)
	} else {
		err = rebuild(root, *only)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// rebuild builds the stale images whose names match a pattern.
func rebuild(root, pattern string) error {
	outdated, err := stale(root)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	var left []image
	for _, im := range outdated {
		if wanted, _ := filepath.Match(pattern, im.name()); !wanted {
			left = append(left, im)
			continue
		}
		group.Go(func() error {
			fatbin, err := im.compile(root)
			if err != nil {
				return err
			}
			return im.write(root, fatbin)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return writeManifest(root, left)
}

func verify(root string) error {
	if err := current(root); err != nil {
		return err
	}
	for _, im := range images(root) {
		if im.format != "bf16" && im.format != "q4_k" && im.source != "select" {
			continue
		}
		fresh, err := im.compile(root)
		if err != nil {
			return err
		}
		committed, err := kernels.Image(im.module(), kernels.Target(im.target))
		if err != nil {
			return err
		}
		if !bytes.Equal(fresh, committed) {
			return fmt.Errorf("%s is not what its sources give with this nvcc; the images are built with 12.9.86", im.name())
		}
	}
	return nil
}

// compile returns the image's fatbin.
func (im image) compile(root string) (fatbin []byte, err error) {
	log.Printf("compiling %s", im.name())
	scratch, err := os.MkdirTemp("", "kernels")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	output := filepath.Join(scratch, "fatbin")
	nvcc := exec.Command("nvcc", append(im.arguments(), "-o", output)...)
	nvcc.Dir = filepath.Join(root, "src")
	// ptxas only remarks on serialised tensor-core instructions, though they halve a kernel's speed.
	if remarks, err := nvcc.CombinedOutput(); err != nil || len(remarks) > 0 {
		return nil, errors.Join(fmt.Errorf("compiling %s:\n%s", im.name(), remarks), err)
	}
	if im.target == string(kernels.Hopper) {
		listing, err := exec.Command("cuobjdump", "-sass", output).Output()
		if found := illegalCopy.Find(listing); err != nil || found != nil {
			return nil, errors.Join(fmt.Errorf("checking %s for illegal instructions: %s", im.name(), found), err)
		}
	}
	return os.ReadFile(output)
}

// illegalCopy is what ptxas can make of a copy with a cache policy (src/ptx.cuh): its descriptor is in an odd register.
var illegalCopy = regexp.MustCompile(`LDGSTS.*desc\[UR\d*[13579]\]`)

// write stores a fatbin. gzip makes it much smaller than nvcc's own compression does.
func (im image) write(root string, fatbin []byte) error {
	var packed bytes.Buffer
	w, err := gzip.NewWriterLevel(&packed, gzip.BestCompression)
	if err != nil {
		return err
	}
	_, err = w.Write(fatbin)
	if err := errors.Join(err, w.Close()); err != nil {
		return err
	}
	return os.WriteFile(im.path(root), packed.Bytes(), 0o644)
}
