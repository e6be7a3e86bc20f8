"""What is learnt from features without labels, on clouds of points whose true classes are known."""

import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from tests.support import CPU
from tutee.evaluation import neighbourhoods
from tutee.evaluation.calibration import Reliability
from tutee.evaluation.familiarity import FALSE_ALARMS, Familiarity
from tutee.tasks.classes.readings import Examples, fit_heads


def clouds(sizes, seed, noise=1.0, width=48):
    """One cloud for each class. They are well apart, but a few labels place their centres badly."""
    centres = torch.randn(len(sizes), width, generator=torch.Generator().manual_seed(0)) * 0.5
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    scatter = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed + 1))
    return centres[labels] + noise * scatter, labels


def heads_for(features, labels, each=5, pooled_width=None, groups=None):
    first = torch.cat([(labels == label).nonzero()[:each, 0] for label in labels.unique()])
    order = torch.cat([first, (~torch.isin(torch.arange(len(labels)), first)).nonzero()[:, 0]])
    groups = torch.arange(len(labels)) if groups is None else groups
    width = pooled_width or features.shape[1]
    return fit_heads(Examples(features[order], width, labels[first], groups[order], len(labels.unique())), 0, CPU)


def accuracy(head, features, labels):
    return float((head.widened(features.shape[1]).layer(features).argmax(1) == labels).float().mean())


@pytest.mark.parametrize("sizes", [(200, 200, 200, 200), (600, 200, 70, 30)], ids=["even", "20 to 1"])
def test_unlabelled_images_help_and_the_confidences_stay_true(sizes):
    heads = heads_for(*clouds(sizes, 0))
    features, labels = clouds(sizes, 1)
    assert heads.best.trust > 0
    assert accuracy(heads.best, features, labels) > accuracy(heads.labels_alone, features, labels) + 0.03

    confidence, said = heads.best.layer(features).softmax(1).max(1)
    reliability = Reliability()
    reliability.add(confidence.numpy(), (said == labels).numpy())
    assert reliability.result().error < 0.15  # Twenty labels cannot show that it is nearly always right.


def test_clusters_that_are_not_the_classes_are_not_trusted():
    def crossed(seed):
        clustered, _ = clouds((100,) * 6, seed, noise=0.05)
        labels = torch.arange(600) % 2
        order = torch.randperm(600, generator=torch.Generator().manual_seed(seed))
        hint = labels[:, None] + 0.3 * torch.randn(600, 1, generator=torch.Generator().manual_seed(seed))
        return torch.cat([clustered[order], hint], 1), labels

    heads = heads_for(*crossed(0), each=20)
    assert accuracy(heads.best, *crossed(1)) >= accuracy(heads.labels_alone, *crossed(1)) - 0.01


def test_copies_of_a_left_out_image_do_not_raise_the_estimate():
    """The labels are arbitrary. Each image has ten unlabelled copies, and a second labelled one."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(60).repeat(12)
    features = torch.randn(60, 32, generator=generator)[groups] + 0.01 * torch.randn(720, 32, generator=generator)
    assert heads_for(features, groups % 2, each=60, groups=groups).best.accuracy < 0.7
    assert heads_for(features, groups % 2, each=60).best.accuracy > 0.8


@pytest.mark.parametrize("telling", ["earlier", "pooled"])
def test_the_labels_choose_the_depths(telling):
    classes, labels = clouds((30, 30, 30), 0, noise=0.5, width=16)
    noise = torch.randn(90, 160 if telling == "pooled" else 16, generator=torch.Generator().manual_seed(5))
    features = torch.cat([noise, classes] if telling == "pooled" else [classes, noise], 1)
    heads = heads_for(features, labels, each=30, pooled_width=16)
    assert (heads.best is heads.pooled) == (telling == "pooled")
    assert heads.pooled.layer.weight.shape == (3, 16) and heads.best.accuracy > 0.9


def test_with_one_label_a_class_nothing_can_be_chosen():
    heads = heads_for(*clouds((30, 30), 0), each=1, pooled_width=16)
    assert heads.best is heads.plain and heads.best.accuracy is None


def test_few_known_images_are_unfamiliar_and_most_of_another_kind_are():
    features, labels = clouds((1000, 1000, 200), 0, noise=0.3)
    new, _ = clouds((1000, 1000, 200), 1, noise=0.3)
    known = features[labels < 2]
    marked = Familiarity.from_own_groups(known, torch.arange(2000)).is_unfamiliar(new).float()
    assert marked[labels < 2].mean() == pytest.approx(FALSE_ALARMS, abs=0.015)
    assert marked[labels == 2].mean() > 0.95


def test_copies_among_the_training_images_do_not_tighten_the_threshold():
    features, _ = clouds((300,), 0)
    new, _ = clouds((1000,), 1)
    doubled = Familiarity.from_own_groups(features.repeat(2, 1), torch.arange(300).repeat(2))
    assert doubled.is_unfamiliar(new).float().mean() < 2 * FALSE_ALARMS
    assert Familiarity.from_own_groups(features, torch.zeros(300)) is None


def nearest_sets(features, count):
    return [set(row) for row in NearestNeighbors(n_neighbors=count, metric="cosine").fit(features).kneighbors()[1]]


def test_the_measures_of_neighbourhoods_are_what_sets_give():
    features, _ = clouds((20, 20, 20), 0)
    moved = features + 0.5 * torch.randn(features.shape, generator=torch.Generator().manual_seed(9))
    near, firm, near_after = nearest_sets(features, 10), nearest_sets(features, 5), nearest_sets(moved, 10)

    edges = sum(len(near[other] & others) for others in near for other in others)
    assert neighbourhoods.clustering(features) == pytest.approx(edges / 6000)

    survived = [other in near_after[one] for one in range(60) for other in firm[one] if one in firm[other]]
    pairs = neighbourhoods.firm_pairs(features)
    assert neighbourhoods.surviving_share(pairs, moved) == pytest.approx(sum(survived) / len(survived))
    assert neighbourhoods.surviving_share(pairs, moved * torch.nan) == 0


def test_the_reading_with_the_tighter_clusters_is_the_clearest():
    clustered, _ = clouds((15,) * 10, 0, noise=0.2)
    noise = torch.randn(150, 480, generator=torch.Generator().manual_seed(3))
    assert neighbourhoods.pooled_is_clearest(torch.cat([noise, clustered], 1), 48)
    assert not neighbourhoods.pooled_is_clearest(torch.cat([clustered, noise[:, :48]], 1), 48)


def test_the_pairs_of_a_tiny_set_can_be_parted():
    start, other = torch.randn(2, 10, 32, generator=torch.Generator().manual_seed(0))
    pairs = neighbourhoods.firm_pairs(start)
    assert neighbourhoods.surviving_share(pairs, start) == 1
    assert neighbourhoods.surviving_share(pairs, other) < 0.65
