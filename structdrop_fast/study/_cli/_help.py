"""What each command's --help says after its flags."""

from .._errors import SOME_UNREADABLE

_IMAGES = """
image files:
  Folders are read with their subfolders, in sorted order. Links are followed,
  and no folder is entered twice. Names that start with a dot, and files
  without an image's extension, are left out. PNG, JPEG, BMP, GIF, TIFF, WebP
  and PNM are read, and AVIF if Pillow has it. Each page or frame is an image:
  turned by its EXIF orientation, laid over white, converted to grey or RGB
  without colour profiles, and resized bilinearly with antialiasing. With 16
  or 32 bits, 65535 is white. A page of floats runs from 0 to 1, or to 255 if
  any value reaches 2. An image that comes out nearly blank, as 8-bit or
  12-bit values do in 16 bits, warns. Unreadable are HEIC, JPEG XL, TIFFs with
  other channels than colour and alpha, and anything over 8192x8192 pixels or
  1 GiB.

arrays:
  An .npz file holds one array, or one called "images", of at most 4 GiB
  unpacked. An .npy file is memory-mapped, and may be larger. Nothing is
  unpickled. The shape is NHWC, NCHW or NHW, with 1, 3 or 4 (RGBA) channels.
  An ambiguous one is refused, as is NHW with a W of 3 or 4: save image[None].
  White is 65535 for uint16, 255 for other integers and True for bool. For
  floats it is 1, or 255 if the largest value is 8 or more. Values outside the
  range, such as normalised ones, are refused. An image with NaN or infinity
  is unreadable.
"""

_OWN_MODEL = """
your own model:
  The factory may lie in the working directory. The weights may be inside a
  training checkpoint, under a prefix such as "module."; they load without
  running code. timm's config gives the preprocessing, as its train.py's flags
  changed it. So does a Hugging Face model's image processor, unless there is
  --mean. Otherwise --image-size is needed. --mean and --std also take one
  value. Classes are named by --classes, else by the checkpoint's or the
  model's id2label, label_names, class_to_idx, classes or class_names, else by
  tune's data, else by their numbers.
"""

_TRAINING = """
presets:
                      quick   short      svhn        cifar10     cifar100
  --depth, --width    18, 16  18, 16     18, 64      50, 64      152, 64
  --epochs            12      20         250         250         500
  --learning-rate     0.05    0.05       0.01        0.01        0.01
    a tenth after     8, 11   14, 19     125, 190    125, 190    250, 375
  --batch-size        64      64         128         128         128
  --augment           crop    flip       crop,flip   crop,flip   crop,flip
  train --p, element  0.1     0.05       0.35        0.2         0.2
    block             0.1     0.05       0.1         0.1         0.15
    channel           0.1     0.05       0.2         0.15        0.15
    layer             0.1     0.05       0.25        0.1         0.25
  study --p           0.1     0.05, 0.1  0.05 to 0.5, in steps of 0.05

  The last three are the paper's, but for the batch size and the grid's upper
  end. Training subtracts each pixel's mean, and uses SGD with momentum 0.9
  and weight decay 1e-4. crop shifts an image by up to an eighth of its size.
  flip mirrors it, which is wrong for text. The epoch with the best validation
  accuracy is kept, and the lower NLL breaks a tie.

data:
  Images are read as `structdrop predict --help` says; an unreadable one is
  named and skipped. For photos/train/cat and photos/test/cat, use --data
  photos/train --test-data photos/test. Classes are matched by name. Test and
  unfamiliar images get the training images' size and channels, and may not
  lie inside --data; of a named data set they are its test split. Subfolders
  of one name are one group, in every class and in --test-data. A level with
  a single name, as in cat/images and dog/images, is passed over.
"""

_SHIFT = """
--shift adds Gaussian noise with a deviation of 0.08 of white, and Gaussian
blur with a deviation of 1/32 of the side, at least a pixel.
"""

_DEMO = """
The data is scikit-learn's 1,797 digits, enlarged from 8x8 to 16x16. The first
600 train, and the last 797 test. The 400 between them fit the temperature and
tune, and served to choose the recipe: a PreAct-ResNet-18 of width 16, batches
of 50, and Adam on a one-cycle schedule that peaks at 0.01.

The digits shown have the highest entropy. The two times are of MonteCarlo,
and of a loop over the same network in torch's and torchvision's layers,
channels-last. They take turns on 64 images; each is the median of five, after
a warm-up. Another CPU or thread count may round differently.
"""

_TRAIN = """
A run that diverges stops with an error. Under torchrun, write -p for --p. The
ranks share each batch, and each takes the GPU of its local rank. BatchNorm
normalises a rank's share, and its running statistics are averaged after each
epoch. Every rank reads the data, and only rank 0 uses the folder. Resuming
needs the same number of ranks.
"""

_EVALUATE = """
One checkpoint is measured in one pass with dropout off and, if it has
dropout, by its samples' mean and agreement. Of several, the first one's pass
and their ensemble are; train each with its own --seed. Images that any of them
was trained or validated on are not scored. --data is the training data: its
validation images add temperature scaling, and the rest is the test set.

A tuned file or --model gets the page of sd.report, on --test-data or --data.
Images that the file was trained or tuned on are not scored.
"""

_STUDY = """
Four networks are trained for each rate, and the ensemble's, whose seeds count
up from 1,000 times --seed. The first of those is the deterministic network.
The agreement table compares five members at p = 0.1, so that rate is always
trained. A network that diverges at another rate is left out with a warning;
any other, or one kind at all its rates, stops the study. train can make the
networks beforehand, with the study's flags and each network's seed.
"""

_ACTIVE = """
Each round trains a new network, tests the mean of its samples after the last
epoch, and labels the images that score highest. A repeat's acquisitions share
its first round and its seeds. quick and short go from 500 labels to 2,000 in
steps of 500, twice; the paper's presets from 2,000 to 10,000 in steps of
1,000, five times. To add repeats, run again with a higher --repeats. The
study of --study need only have begun; its curves with the same dropout and
rate are replaced.
"""

_PREDICT = f"""
An unreadable image is named and gets an empty row; the exit status is then
{SOME_UNREADABLE}. A network trained with --dropout none runs once, and its
mutual information is 0.

Finished batches go to FILE.resume, and FILE is replaced once it is whole. The
run starts again if a flag, the release, or an input's path, size or
modification time differs. A second process with the same --out is refused.

So that no name is a spreadsheet formula, a path that starts with anything but
a letter, digit or _ gets ./ before it, and a class gets an apostrophe before
=, +, - or @ wherever a cell could start, unless it is a negative integer. A
byte that is not UTF-8 is written as \\xe9, and a backslash that would read as
such an escape as \\x5c.
"""

DETAILS = {
    "demo": _DEMO,
    "train": _TRAIN + _TRAINING,
    "evaluate": _EVALUATE + _SHIFT + _OWN_MODEL,
    "study": _STUDY + _SHIFT + _TRAINING,
    "active": _ACTIVE + _TRAINING,
    "tune": _OWN_MODEL,
    "predict": _PREDICT + _OWN_MODEL + _IMAGES,
}
